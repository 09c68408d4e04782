"""Fallback detection and model name comparison, shared by all hosts."""

import re
from collections.abc import Mapping, Sequence

from payonce.utils.lru import memoize

# The prefix of a model name: a route, or Bedrock's region and vendor.
_PREFIX = re.compile(r"^.*/|^([a-z-]+\.){1,2}(?=[a-z])")
# The suffix: a date, a snapshot number, Bedrock's version or a router's tier.
_RELEASE = re.compile(
    r"(?:[-@:](?P<date>\d{4}-?\d\d-?\d\d|\d\d-\d{4}|\d\d-\d\d|\d{3,4})|[-@:]latest"
    r"|-v\d:\d|:(free|nitro|floor|exacto))$"
)
# Maps names in OpenAI and Azure responses to the requested name.
_RESPONSE_ALIASES = dict.fromkeys(("text-embedding-ada-002-v2", "ada"), "text-embedding-ada-002")
_WORDS = re.compile(r"[a-z]+")
_VERSION = re.compile(r"\d+")


def is_fallback(model: str, declared: bool | None, failed_models: Sequence[str]) -> bool:
    """Return `declared` if set, else whether `model` differs from the first of `failed_models`."""
    if declared is not None:
        return declared
    return bool(failed_models) and failed_models[0] != model


def is_same_model(requested: str, other: str, aliases: Mapping[str, str]) -> bool:
    """Whether `other` names the `requested` model, possibly with a prefix, suffix or alias."""
    if requested == other:
        return True
    names = [requested]
    while (alias := aliases.get(names[-1].lower())) and alias not in names:
        names.append(alias)
    return any(_is_equivalent_name(name, other) for name in names)


def normalize_model_name(model: str) -> str:
    """Return a name that is equal for all spellings of one snapshot."""
    return " ".join(_split_snapshot(model))


@memoize(1024)
def _is_equivalent_name(requested: str, other: str) -> bool:
    requested_name, requested_date = _split_snapshot(requested)
    other_name, other_date = _split_snapshot(other)
    if requested_date and other_date and requested_date != other_date:
        return False
    if requested_name == other_name:
        return True
    requested_words = sorted(_WORDS.findall(requested_name))
    other_words = sorted(_WORDS.findall(other_name))
    requested_version = _VERSION.findall(requested_name)
    if requested.lower().endswith("-latest") and not requested_version:
        # A name such as `gemini-flash-latest` matches any version.
        return requested_words == [word for word in other_words if word != "preview"]
    # OpenRouter reports `claude-sonnet-4.6` as `claude-4.6-sonnet`.
    return requested_words == other_words and requested_version == _VERSION.findall(other_name)


def _split_snapshot(model: str) -> tuple[str, str]:
    """Return the base name and the snapshot date, which may be empty."""
    name = _PREFIX.sub("", _PREFIX.sub("", model.strip().lower().removesuffix(".gguf")))
    name = _RESPONSE_ALIASES.get(name, name)
    date = ""
    while match := _RELEASE.search(name):
        date = date or (match["date"] or "").replace("-", "")
        name = name[: match.start()]
    # Gateways write `claude-sonnet-4.5` for `claude-sonnet-4-5`, and Azure `gpt-35-turbo`.
    return name.replace("gpt-35", "gpt-3.5").replace(".", "-"), date
