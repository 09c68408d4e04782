"""The names under which LiteLLM's table lists a model."""

import re
from collections.abc import Callable, Iterator

from payonce.formats.values import Json, as_str

_NOT_MODELS = ("sample_spec", "fallback_generalizations")
_LOCAL = ("ollama", "lemonade")

_PROVIDER_ALIASES = {
    "ollama_chat": "ollama",
    "bedrock_converse": "bedrock",
    "cohere_chat": "cohere",
    "text-completion-openai": "openai",
    "azure_text": "azure",
    "vertex_ai_beta": "vertex_ai",
    "google": "gemini",
}
# These names identify a protocol, which can serve any provider's model.
_GATEWAYS = ("openai", "openai_like", "custom_openai", "litellm_proxy")
# Maps a provider to another whose list prices it shares.
_LIST_PRICE_PROVIDERS = {"azure": "openai", "gemini": "vertex_ai", "vertex_ai": "gemini"}
# OpenRouter charges these vendors' list prices, and the table may lack its entries.
_OPENROUTER_VENDORS = {
    "openai": "openai",
    "anthropic": "anthropic",
    "google": "gemini",
    "x-ai": "xai",
}
# The vendors whose models the table lists only under a prefix.
_VENDOR = re.compile(
    r"(?P<gemini>gemini|veo-|lyria-|nano-banana|deep-research-)|(?P<perplexity>sonar|pplx-)"
    r"|(?P<xai>grok)|(?P<deepseek>deepseek)|(?P<zai>glm)"
    r"|(?P<mistral>(open-)?[a-z]+[sx]tral)|(?P<voyage>voyage|rerank-(lite-)?\d)"
    r"|(?P<moonshot>kimi|moonshot)|(?P<minimax>minimax)",
    re.I,
)
_GOOGLE_PATH = re.compile(r"(projects/[^/]+/locations/[^/]+/)?(publishers/[^/]+/)?models/")
_ROUTE = re.compile(
    r"(converse|invoke|converse_like|responses|o_series|gpt5_series|[a-z]{2}-(?!gov)[a-z]+-\d)/"
    r"|arn:aws:bedrock:[^/]*:(foundation-model|inference-profile)/"
)
_GEOGRAPHY = re.compile(r"(us|eu|apac|au|jp|ca|global)\.(?=[\w-]+\.)")


def find_table_entry(
    get_entry: Callable[[str], Json | None], model: str, provider: str | None, region: str | None
) -> tuple[str, Json] | None:
    """Return the name and the entry under which the table lists `model`."""
    limits_only = None
    for candidate_name, providers in _generate_candidates(model, normalize_provider(provider)):
        for name in dict.fromkeys((candidate_name, candidate_name.lower())):
            entry = _resolve_entry(get_entry, name)
            if entry is None:
                continue
            entry_provider = normalize_provider(as_str(entry.get("litellm_provider")))
            # An entry without `litellm_provider` matches any provider.
            if providers and entry_provider and entry_provider not in providers:
                continue
            if _has_prices(entry):
                return _find_regional_entry(get_entry, name, entry_provider, region) or (
                    name,
                    entry,
                )
            # LiteLLM's Router lists each deployment's model, with no price if it knows none.
            limits_only = limits_only or (name, entry)
    return (
        _find_regional_entry(get_entry, model, normalize_provider(provider), region) or limits_only
    )


def _find_regional_entry(
    get_entry: Callable[[str], Json | None], name: str, provider: str, region: str | None
) -> tuple[str, Json] | None:
    if not region:
        return None
    regional = f"{provider}/{region}/{name.removeprefix(f'{provider}/')}"
    entry = _resolve_entry(get_entry, regional)
    return (regional, entry) if entry and _has_prices(entry) else None


def _has_prices(entry: Json) -> bool:
    return any("cost" in key or "pricing" in key for key in entry)


def _resolve_entry(get_entry: Callable[[str], Json | None], name: str) -> Json | None:
    entry = None if name in _NOT_MODELS else get_entry(name)
    if entry is None:
        return None
    if entry.get("alias_of"):
        entry = (get_entry(as_str(entry["alias_of"])) or {}) | entry
    return _remove_placeholders(name, entry)


def _generate_candidates(
    model: str, provider: str, depth: int = 0
) -> Iterator[tuple[str, tuple[str, ...]]]:
    """Yield table names for `model`, best first, each with the providers whose entry applies."""
    if depth > 4:
        return
    accepts_any_provider = not provider or provider in _GATEWAYS
    if provider:
        yield f"{provider}/{model}", ()
    yield (
        model,
        () if accepts_any_provider else (provider, _LIST_PRICE_PROVIDERS.get(provider, provider)),
    )
    prefix, _, rest = model.partition("/")
    if match := _GOOGLE_PATH.match(model):
        google = "vertex_ai" if match[2] else "gemini"
        yield from _generate_candidates(
            model[match.end() :], google if accepts_any_provider else provider, depth + 1
        )
    elif match := _ROUTE.match(model):
        yield from _generate_candidates(model[match.end() :], provider, depth + 1)
    elif rest and (accepts_any_provider or normalize_provider(prefix) == provider):
        yield from _generate_candidates(rest, normalize_provider(prefix), depth + 1)
    elif provider == "openrouter" and prefix in _OPENROUTER_VENDORS:
        yield from _generate_candidates(rest, _OPENROUTER_VENDORS[prefix], depth + 1)
    elif provider == "anthropic" and "." in model and depth:
        # Routers write `anthropic/claude-sonnet-4.5`.
        yield model.replace(".", "-"), (provider,)
    elif model.startswith("ft:") and model.count(":") > 1:
        yield from _generate_candidates(":".join(model.split(":")[:2]), provider, depth + 1)
    elif (match := _GEOGRAPHY.match(model)) and (accepts_any_provider or provider == "bedrock"):
        # Regional profiles cost more than the plain id, so another region is the closer match.
        for region in ("",) if match[1] == "global" else ("eu.", "us.", ""):
            yield region + model[match.end() :], ("bedrock",)
    elif provider == "fireworks_ai":
        yield f"{provider}/accounts/fireworks/models/{model}", ()
    elif provider == "ollama":
        yield f"{provider}/{model.partition(':')[0]}", ()
    elif accepts_any_provider and (match := _VENDOR.match(model)):
        yield f"{match.lastgroup}/{model}", ()


def normalize_provider(provider: str | None) -> str:
    name = (provider or "").lower()
    return "vertex_ai" if name.startswith("vertex_ai") else _PROVIDER_ALIASES.get(name, name)


def _remove_placeholders(name: str, entry: Json) -> Json:
    """The table writes 0 both for "free" and for "not known"."""
    if entry.get("litellm_provider") in _LOCAL or name.endswith(":free"):
        return entry
    charged = any(
        value
        for key, value in entry.items()
        if "put_cost_per" in key and key.endswith(("token", "query", "request"))
    )
    return {
        key: value
        for key, value in entry.items()
        if value != 0
        # A zero cache write price means no surcharge. A router's zero excludes the selected model.
        or (charged and not key.startswith("cache_creation") and not name.endswith("router"))
    }
