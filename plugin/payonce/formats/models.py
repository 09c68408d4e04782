"""Model properties derived from the name. Patterns match the full name, never a substring."""

import re

from payonce.utils.lru import memoize

_MAX_NAME_LENGTH = 512
# The start of a vendor's model name, after any provider or region prefix.
_START = r"(^|[/.]|^databricks-|/databricks-)"
_CLAUDE = re.compile(_START + r"claude-(\d|v\d|instant|haiku|sonnet|opus|fable|mythos)", re.I)
_NOVA_OR_QWEN = re.compile(
    _START + r"(nova-(\d|micro|lite|pro|premier)|qwen(\d|-(max|plus|flash|turbo|coder|vl)))", re.I
)
_GEMINI = re.compile(r"(^|/)gemini-(\d|flash|pro)", re.I)
_DATE = r"(-\d{4}-\d\d-\d\d)?"
_PER_CALL_SEARCH = re.compile(
    rf"(^|/)(gpt-\d[\w.]*(-mini)?-search-(preview|api){_DATE}"
    r"|sonar(-reasoning)?(-pro)?(-search)?|gemini-\d[\w.-]*-search)$|:online$",
    re.I,
)
_AGENTIC_SEARCH = re.compile(
    rf"(^|/)((o\d(-mini)?|sonar)-deep-research{_DATE}|deep-research-(pro-|max-)?preview[\d-]*"
    r"|compound(-beta)?(-mini)?|(pplx|sonar|llama-3[.\d]*-sonar)-[\w-]+-online)$"
    # Perplexity's presets enable its search tools.
    r"|(^|/)preset/[\w-]+$",
    re.I,
)


@memoize(1024)
def is_claude(model: str) -> bool:
    return _CLAUDE.search(model[:_MAX_NAME_LENGTH]) is not None


def is_gemini(model: str) -> bool:
    return _GEMINI.search(model[:_MAX_NAME_LENGTH]) is not None


@memoize(1024)
def requires_explicit_cache_hint(model: str) -> bool:
    return is_claude(model) or _NOVA_OR_QWEN.search(model[:_MAX_NAME_LENGTH]) is not None


@memoize(1024)
def has_per_call_search_fee(model: str) -> bool:
    """Whether every call searches the web and is billed one search fee."""
    return _PER_CALL_SEARCH.search(model[:_MAX_NAME_LENGTH]) is not None


@memoize(1024)
def is_search_model(model: str) -> bool:
    """Whether `model` searches the web even if the request declares no search tool."""
    return (
        has_per_call_search_fee(model)
        or _AGENTIC_SEARCH.search(model[:_MAX_NAME_LENGTH]) is not None
    )
