"""Fields and headers that may only label a request. A report can suggest ignoring them."""

import re

from payonce.config.ignored_fields import HEADER_PREFIX, validate_ignored_field
from payonce.utils.lru import memoize

_MAX_NAME_LENGTH = 100
# Documented to affect the response. A cache rule may ignore them, but no report suggests it.
_GENERATION_FIELDS = re.compile(
    r"(extra_body\.|additionalModelRequestFields\.)?("
    r"temperature|top_[a-z]+|min_[a-z]+|max_[a-z_]+|typical_p|[a-z_]+_penalty|seed|random_seed|n"
    r"|best_of|stop[a-z_]*|logit_bias|logprobs|echo|suffix|stream_options|store|include|truncat\w+"
    r"|response_format|text|verbosity|reasoning\w*|thinking\w*|output_\w+|prediction|modalities"
    r"|audio|tool_\w+|toolConfig|function_call|parallel_tool_calls|generation_?[cC]onfig|options"
    r"|inferenceConfig|safety_?[sS]ettings|guard\w+|guided_\w+|structured_outputs|grammar|format"
    r"|json_schema|chat_template\w*|context\w*|anthropic_\w+|betas|provider|route|transforms"
    r"|input_type|task\w*|instruction|prompt_(id|variables|version|name)|variables|cache_salt"
    r"|return_\w+|rank_fields|service_tier|mock_\w+|api_\w+|base_url|custom_llm_provider"
    r")(\..*)?"
)
# These identify the caller or the route. Ignoring one could serve another caller's response.
_IDENTITY_HEADERS = re.compile(
    r"^(accept|content-|anthropic-|openai-|origin$|forwarded$)|host|route|model|version|lang"
    r"|user|tenant|org|team|account|customer|client|project|workspace|role|group|email|cert"
    r"|identity|principal|subject|scope|auth|assertion"
)
# The remaining patterns match the words of a name, joined by `_`.
_LABEL_NAME = re.compile(
    r"session|request(?!_metadata)|trace|span|correlation|nonce|timestamp|uuid|experiment"
    r"|(^|_)(run|job|build|eval|batch|attempt|retry|call|ts)(_|$)"
)
# OpenAI documents `safety_identifier` and `prompt_cache_key` as the successors of `user`. An
# object that is recorded whole, such as `metadata`, may contain an id.
_USER_NAME = re.compile(
    r"user|customer|tenant|account|member|person|people|owner|caller|requester|actor|visitor"
    r"|employee|patient|student|player|subscriber|contact|profile|login|email|phone|device|identi"
    r"|principal|subject|cache_key|(^|_)(usr|uid|sub|upn|ip|org|team|client|author|name)(_|$)"
    r"|(metadata|labels|tags|headers|attributes|properties)$"
)
_ID_NAME = re.compile(r"(^|_)(uu|gu)?ids?$")
_RUN_ID_NAME = re.compile(
    r"(session|request|trace|span|correlation|experiment|run|job|build|eval|batch|attempt|call)"
    r"_(uu|gu)?ids?$"
)
_WORD_BOUNDARY = re.compile(r"[-_.: ]+|(?<=[a-z0-9])(?=[A-Z])")


def has_label_name(name: str) -> bool:
    return _LABEL_NAME.search(_normalize_name(name)) is not None


def may_identify_user(name: str) -> bool:
    """Whether `name` is named for a person, or is an id of anything but a run or a request."""
    name = _normalize_name(name)
    return bool(
        _USER_NAME.search(name) or (_ID_NAME.search(name) and not _RUN_ID_NAME.search(name))
    )


def _normalize_name(name: str) -> str:
    return _WORD_BOUNDARY.sub("_", name.removeprefix(HEADER_PREFIX)).lower()


@memoize(1024)
def is_label_candidate(name: str) -> bool:
    """`name` is in the format of a cache rule's `ignore` list."""
    if len(name) > _MAX_NAME_LENGTH:
        return False
    if validate_ignored_field(name) or name != name.strip() or not name.isprintable():
        return False
    if name.startswith(HEADER_PREFIX):
        return _IDENTITY_HEADERS.search(name.removeprefix(HEADER_PREFIX)) is None
    return _GENERATION_FIELDS.fullmatch(name) is None
