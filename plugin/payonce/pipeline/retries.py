"""How earlier attempts affect a retry or a fallback. A request's first attempt skips this."""

from collections.abc import Sequence

from msgspec.structs import replace

from payonce.fallback.decision import is_fallback
from payonce.fallback.target import UpstreamTarget
from payonce.pipeline.attempt import Attempt, AttemptState
from payonce.pipeline.plan import AttemptRoute


def update_route(
    route: AttemptRoute,
    earlier: Sequence[Attempt],
    primary_target: UpstreamTarget | None,
    declared_fallback: bool | None,
) -> None:
    """Update `route` for the `earlier` attempts, and set their `overlaps_latest`.

    `primary_target` is the target that stores the request's provider-side state so far.
    """
    model, service = route.target.model, route.api_format.service
    failed_models = [
        attempt.target.model
        for attempt in earlier
        if attempt.failed and not attempt.is_host_call and attempt.api_format.service == service
    ]
    target = replace(route.target, is_fallback=is_fallback(model, declared_fallback, failed_models))
    route.target = target
    route.is_fallback_declared = declared_fallback is not None
    route.number = len(earlier) + 1
    route.previous_error = earlier[-1].record.error_class if earlier else None
    if not route.is_auxiliary_call:
        for attempt in earlier:
            attempt.overlaps_latest = attempt.is_open
    if any(each.usage_was_rejected and each.target.model == model for each in earlier):
        route.may_add_stream_usage = False

    # After a success, a further call is the host's next step and not a retry.
    is_next_step = route.is_auxiliary_call or (bool(earlier) and earlier[-1].succeeded)
    if target.is_fallback:
        # A host that starts with a fallback has skipped the target that stores the state.
        route.primary_target = primary_target or UpstreamTarget("", account=object())
    else:
        route.primary_target = target if primary_target is None or is_next_step else primary_target
    route.crosses_accounts = (target.provider, target.account) != (
        route.primary_target.provider,
        route.primary_target.account,
    )


def sum_wait_seconds(earlier: Sequence[Attempt], host_call: Attempt | None) -> float:
    """Return how long the request has waited for budget, which all its attempts share."""
    seconds = sum(attempt.wait_seconds for attempt in earlier)
    if host_call and host_call.state is AttemptState.WITHDRAWN:
        seconds += host_call.wait_seconds
    return seconds
