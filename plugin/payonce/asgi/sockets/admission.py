"""Resolves the caller and upstream target of one WebSocket, and reserves budget for it."""

from collections.abc import Callable
from time import perf_counter
from typing import NamedTuple

from payonce.asgi.auth import AuthResult
from payonce.budget.refusal import Refused
from payonce.cache.controls import NO_CONTROLS
from payonce.fallback.decision import is_same_model
from payonce.fallback.target import UpstreamTarget
from payonce.formats import ApiEndpoint
from payonce.formats.sockets import SocketFormat
from payonce.formats.values import Json
from payonce.pipeline.attempt import Attempt
from payonce.pipeline.costing import CostCalculator
from payonce.pipeline.parsing import analyze_body
from payonce.pipeline.plan import AdmissionOptions
from payonce.pipeline.request import RequestContext
from payonce.pipeline.request_info import RequestInfo
from payonce.runtime.runtime import Runtime
from payonce.tenants.callers import ResolvedCaller


class SocketDeployment(NamedTuple):
    """The deployment to which the host has routed a WebSocket."""

    # The model name that the client used, such as a Router's group.
    model: str
    target: UpstreamTarget
    # Takes `target` and any other model that an event names.
    find_target: Callable[[UpstreamTarget, str], UpstreamTarget]


class SocketReservation(NamedTuple):
    request: RequestContext
    attempt: Attempt

    async def withdraw(self) -> None:
        try:
            await self.attempt.withdraw()
        finally:
            self.request.close(400, False)


class SocketAdmission:
    """`auth_result` is None for a host that sets `host_caller` after its own authentication."""

    def __init__(self, runtime: Runtime, auth_result: AuthResult | None, session_name: str) -> None:
        self.host_caller: ResolvedCaller | None = None
        self.deployment: SocketDeployment | None = None
        self._runtime = runtime
        self._auth_result = auth_result
        self._session_name = session_name

    @property
    def has_caller(self) -> bool:
        return self._auth_result is not None or self.host_caller is not None

    def get_caller(self) -> ResolvedCaller:
        if self.host_caller is not None:
            return self.host_caller
        assert self._auth_result is not None, "get_caller requires has_caller"
        return self._auth_result.resolve_caller(
            self._runtime, self._auth_result.is_accepted(self._runtime)
        )

    def mark_authenticated(self) -> None:
        """Call after usage is reported. An app may accept a socket before it checks the key."""
        if self._auth_result is not None:
            self._runtime.caller_auth_cache.accept(self._auth_result.identity.tenant)

    def open_request(self, api_format: SocketFormat, model: str, body: Json) -> RequestContext:
        """`model` applies if `body` names none."""
        path_model = None if body.get("model") else self._resolve_model(api_format, model)
        endpoint = ApiEndpoint(api_format, "", path_model, streamed=True)
        parsed_body = analyze_body(endpoint, body, self._runtime.settings)
        caller = self._runtime.callers.assign_session(self.get_caller(), self._session_name)
        info = RequestInfo(parsed_body, caller, NO_CONTROLS)
        return RequestContext(self._runtime, info, perf_counter(), "other_route")

    async def check_budget(self, request: RequestContext) -> None:
        """Raise Refused if a budget is spent. Nothing stays reserved."""
        attempt = await self._admit(request, None, enforce=True)
        await attempt.withdraw()

    async def reserve(
        self, api_format: SocketFormat, model: str, body: Json, *, enforce: bool = True
    ) -> SocketReservation:
        """Raise Refused if `enforce` is set and the estimate for `body` does not fit."""
        request = self.open_request(api_format, model, body)
        try:
            attempt = await self._admit(request, body, enforce=enforce)
        except Refused as refusal:
            request.reject_request(refusal)
            raise
        except BaseException:
            request.close(None, False)
            raise
        attempt.take_body()
        return SocketReservation(request, attempt)

    async def reserve_started(
        self, api_format: SocketFormat, model: str, body: Json
    ) -> tuple[SocketReservation, Refused | None]:
        """Reserve for work that is already running, which counts even if it is refused."""
        try:
            return await self.reserve(api_format, model, body), None
        except Refused as refusal:
            return await self.reserve(api_format, model, body, enforce=False), refusal

    def is_priced_by_duration(self, api_format: SocketFormat, model: str) -> bool:
        target = self._find_target(self._resolve_model(api_format, model))
        price = CostCalculator(
            self._runtime.prices, self._runtime.aliases, target, api_format
        ).price
        return price is not None and "second" in price.fees and not price.has_input

    async def _admit(self, request: RequestContext, body: Json | None, *, enforce: bool) -> Attempt:
        target = self._find_target(request.info.parsed_body.model)
        options = AdmissionOptions(enforce=enforce, needs_price=False)
        return await request.admit(target, body, is_host_call=True, options=options)

    def _resolve_model(self, api_format: SocketFormat, model: str) -> str:
        return self.deployment.model if self.deployment and api_format.uses_session_model else model

    def _find_target(self, model: str) -> UpstreamTarget:
        deployment = self.deployment
        if deployment is None:
            return UpstreamTarget(model)
        is_alias = model in ("", deployment.model)
        if is_alias or is_same_model(deployment.target.model, model, self._runtime.aliases):
            return deployment.target
        return deployment.find_target(deployment.target, model)
