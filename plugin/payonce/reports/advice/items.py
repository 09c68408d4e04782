"""The text of each advice item: the change, its saving and its risk."""

from msgspec import Struct

from payonce.reports.advice.policy_text import format_duration
from payonce.reports.advice.prompt_cache import PromptCacheFinding
from payonce.reports.advice.replay import ReplayConfig, ReplayScore
from payonce.reports.advice.search import ConfigChange
from payonce.reports.advice.traffic import RecordedTraffic
from payonce.reports.prefix_changes import describe_prefix_change, list_costly_changes
from payonce.utils.formatting import format_count, format_dollars, sanitize_text
from payonce.utils.money import to_usd

_FLAG_DESCRIPTIONS = {
    "any_temperature": (
        "Reuse responses at any temperature",
        "A repeat gets the same response, not a new sample. Wrong for a Regenerate button, and "
        "for a retry after a bad response.",
    ),
    "streams": (
        "Reuse streams",
        "A stored stream arrives all at once, not at the model's pace.",
    ),
    "tool_calls": (
        "Reuse tool calls",
        "A repeat gets the same call with the same id, and the client runs the tool again. Wrong "
        "where ids must be unique.",
    ),
    "truncated": (
        "Reuse responses that reach their own output limit",
        "A repeat gets the same truncated response. Right for a judge with max_tokens: 1.",
    ),
    "remote_urls": (
        "Reuse responses about files at a URL",
        "If the file changes, or access to it ends, the old response is still served.",
    ),
}
_ENABLE_RISK = (
    "Responses are kept in the store. A repeat does not reach your app, so it misses a change "
    "to a system prompt or an index that the app adds, until you purge or change a revision."
)
_ENFORCE_RISK = " Leaving observe mode also makes budgets refuse."
_TTL_RISK = "A response can be that old. After a model or a hidden prompt changes, purge."
_IGNORE_RISK = (
    "Requests that differ only in it share a response. Check that nothing behind payonce depends "
    "on it, as an app might on a session."
)
_SAMPLES_WARNING = (
    "This merges samples. If a run needs N distinct responses to one prompt, add `samples: N` to "
    "the rule."
)
_SIZE_RISK = "It takes more disk, or memory in Redis."
_PROMPT_CACHE_RISK = (
    "Writing a prefix costs more than sending it, which is counted here. It loses money if "
    "traffic thins out, or is spread over several provider accounts."
)
_PREFIX_CHANGE_RISK = (
    "This needs a change to your prompt, so it is not in the total. Keep that part constant, or "
    "move what varies to the end of the last message."
)
_MAX_PREFIX_CHANGES = 5


class AdviceItem(Struct):
    change: str
    # The additional full hits.
    hits: int
    # None if no affected request has a known cost.
    saving_usd: str | None
    risk: str
    merges_samples: bool = False


def build_item(change: str, gain: ReplayScore, risk: str) -> AdviceItem:
    merges_samples = bool(risk and gain.merged_samples)
    if merges_samples:
        risk += f" {_SAMPLES_WARNING}"
    return AdviceItem(change, gain.hits, _format_saving(gain), risk, merges_samples)


def build_enable_item(
    traffic: RecordedTraffic, gain: ReplayScore, default_gain: ReplayScore
) -> AdviceItem:
    title = "Turn the cache on"
    risk = _ENABLE_RISK
    if traffic.disabled_mode == "observe":
        title += " and leave observe mode"
        risk += _ENFORCE_RISK
    if default_gain != gain:
        saving = format_dollars(_format_saving(default_gain), "an unknown amount")
        title += f" (that alone: {saving}, {format_count(default_gain.hits, 'hit')})"
    return build_item(title, gain._replace(merged_samples=default_gain.merged_samples), risk)


def build_rule_item(
    change: ConfigChange, config: ReplayConfig, owner: str, label: str, gain: ReplayScore
) -> AdviceItem:
    """`label` is the name of the field or header, for a change that ignores one."""
    if change.kind == "flag":
        title, risk = _FLAG_DESCRIPTIONS[change.name]
        return build_item(f"{title} for {owner} ({change.name})", gain, risk)
    if change.kind == "ttl":
        return build_item(
            f"Keep responses for {format_duration(config.ttl)} for {owner} (ttl)", gain, _TTL_RISK
        )
    title = f"Ignore {sanitize_text(label, 100)}, which keeps changing, for {owner} (ignore)"
    return build_item(title, gain, _IGNORE_RISK)


def build_size_item(variables: list[str], gain: ReplayScore) -> AdviceItem:
    return build_item(f"Raise the cache's size ({', '.join(variables)})", gain, _SIZE_RISK)


def build_prompt_cache_item(finding: PromptCacheFinding) -> AdviceItem:
    title = (
        f"Use the provider's prompt cache for {sanitize_text(finding.model)}: "
        f"{format_count(finding.reads, 'call')} would read it (prompt_cache)"
    )
    return build_item(title, ReplayScore(finding.saved), _PROMPT_CACHE_RISK)


def list_prefix_change_items(traffic: RecordedTraffic) -> list[AdviceItem]:
    return [
        AdviceItem(describe_prefix_change(row), 0, row.cost_usd, _PREFIX_CHANGE_RISK)
        for row in list_costly_changes(traffic.prefix_changes, _MAX_PREFIX_CHANGES)
    ]


def list_caveats(traffic: RecordedTraffic) -> list[str]:
    """Describe the requests that the estimates exclude."""
    caveats = []
    if traffic.unpriced:
        caveats.append(
            f"{format_count(traffic.unpriced, 'request')} had a pending or unpriced attempt, "
            "whose cost is in no amount here."
        )
    if traffic.bypass_reasons:
        reasons = (
            f"{sanitize_text(reason)} {number:,}"
            for reason, number in traffic.bypass_reasons.most_common(8)
        )
        caveats.append(f"No cache rule can reach these requests: {', '.join(reasons)}.")
    return caveats


def _format_saving(gain: ReplayScore) -> str | None:
    if gain.unpriced and not gain.saved:
        return None
    return to_usd(gain.saved)
