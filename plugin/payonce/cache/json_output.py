"""Validation of a response against the JSON format that its request specified."""

from collections import defaultdict
from collections.abc import Callable
from time import thread_time
from typing import Any

import msgspec

from payonce.formats.base import ApiFormat
from payonce.formats.values import as_dict

# The client supplies the schema, so validation time needs a bound that does not depend on it.
_MAX_CPU_SECONDS = 0.5
# Not evaluated: a regular expression can backtrack without bound, and `uniqueItems` is quadratic.
_SKIPPED_KEYWORDS = ("pattern", "uniqueItems")


def matches_json_schema(api_format: ApiFormat, response_body: bytes, json_schema: bytes) -> bool:
    """Whether the text of every choice is JSON that is valid under `json_schema`.

    Returns False if the schema cannot be evaluated, so that the response is not stored.
    """
    try:
        documents = [msgspec.json.decode(text) for text in _read_texts(api_format, response_body)]
        if json_schema == b"{}":
            return True
        # `patternProperties` makes other keywords evaluate its regular expressions too.
        if b'"patternProperties"' in json_schema:
            return False
        return all(map(_build_validator(msgspec.json.decode(json_schema)), documents))
    except Exception:
        # jsonschema raises arbitrary exceptions for a malformed schema.
        return False


def _read_texts(api_format: ApiFormat, response_body: bytes) -> list[str]:
    framing = api_format.select_framing(response_body.lstrip()[:16])
    payloads = [response_body]
    if framing is not None:
        payloads = [event.data for event in framing.feed(response_body) + framing.finish()]
    fragments: defaultdict[int, list[str]] = defaultdict(list)
    for payload in payloads:
        if payload and payload != b"[DONE]":
            for choice_index, fragment in api_format.get_output_texts(
                as_dict(api_format.decode_response(payload))
            ):
                fragments[choice_index].append(fragment)
    return ["".join(choice) for choice in fragments.values()]


def _build_validator(schema: Any) -> Callable[[object], bool]:
    # Imported on first use, since it adds about 60 ms to start-up.
    from jsonschema import Draft202012Validator, validators
    from referencing import Registry

    deadline = thread_time() + _MAX_CPU_SECONDS

    def limit_evaluations(keyword: Callable[..., Any]) -> Callable[..., Any]:
        def evaluate(*args: Any) -> Any:
            if thread_time() > deadline:
                raise TimeoutError(f"validation took more than {_MAX_CPU_SECONDS} s of CPU time")
            return keyword(*args)

        return evaluate

    keywords: Any = Draft202012Validator.VALIDATORS
    validator_class = validators.create(
        meta_schema={},
        validators={
            name: limit_evaluations(keyword)
            for name, keyword in keywords.items()
            if name not in _SKIPPED_KEYWORDS
        },
    )
    # An empty registry prevents the retrieval of a remote `$ref`.
    validator = validator_class(_remove_dialects(schema), registry=Registry())
    return lambda document: bool(validator.is_valid(document))


def _remove_dialects(node: Any) -> Any:
    """jsonschema switches to its own unbounded validator class wherever it finds `$schema`."""
    if isinstance(node, list):
        return [_remove_dialects(item) for item in node]
    if isinstance(node, dict):
        return {name: _remove_dialects(item) for name, item in node.items() if name != "$schema"}
    return node
