import json

import pytest

from payonce.budget.failure_billing import is_failure_unbilled
from payonce.formats.error_billing import classify_error_billing, parse_error_fields
from payonce.testing.wire import FORMATS


def classify_body(status, body, error_type=""):
    return classify_error_billing(status, parse_error_fields(status, body, error_type))


def build_openai_error(message, kind="invalid_request_error", **fields):
    return {"error": {"message": message, "type": kind, "param": None, "code": None, **fields}}


def build_relayed_error(status, message):
    return build_openai_error(message, None, code=str(status))


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, build_openai_error("Reduce your prompt.", code="context_length_exceeded")),
        (400, build_openai_error("Bad value.", param="temperature")),
        (400, build_openai_error("Invalid 'safety_identifier': string too long.")),
        (400, build_openai_error("messages.1.content.0: Invalid `signature` in `thinking` block")),
        (400, {"error": {"code": 400, "message": "API key not valid.", "status": "INVALID"}}),
        (400, {"object": "error", "message": "max_tokens is too large", "type": "BadRequestError"}),
        (422, {"detail": [{"loc": ["body"], "msg": "Field required", "input": "guardrail"}]}),
        (429, build_openai_error("Slow down.", "rate_limit_error")),
        (500, build_openai_error("Sorry.", "server_error")),
        (503, [{"error": {"code": 503, "message": "Busy.", "status": "UNAVAILABLE"}}]),
        (529, {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}),
    ],
)
def test_provider_validation_error_is_free(status, body):
    assert classify_body(status, json.dumps(body).encode()) == "free"


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, build_openai_error("Filtered.", None, code="content_filter", param="prompt")),
        (400, build_openai_error("Tool call validation failed", code="tool_use_failed")),
        (500, build_openai_error("No.", "server_error", code="request_timeout")),
        (400, build_openai_error("No.", innererror={"code": "ResponsibleAIPolicyViolation"})),
        (200, {"error": {"code": 504}}),
        (504, "<html>Gateway Time-out</html>"),
    ],
)
def test_a_filter_a_guardrail_or_a_timeout_is_billed(status, body):
    assert classify_body(status, body) == "billed"


@pytest.mark.parametrize(
    ("status", "body"),
    [
        (400, build_relayed_error(400, "litellm.ContextWindowExceededError: too much")),
        (400, {"error": {"type": "None", "param": "None", "code": 400}}),
        (400, {"detail": "no"}),
        (500, {"detail": "Internal Server Error"}),
        (500, build_relayed_error(500, "litellm.InternalServerError: Server disconnected")),
        (502, b"<html>Bad Gateway</html>"),
        (500, b"\xff"),
        (500, b"[" * 100_000),
    ],
    ids=range(8),
)
def test_error_without_known_code_is_inconclusive(status, body):
    assert classify_body(status, body) is None


@pytest.mark.parametrize("api_format", ["openai_chat", "anthropic_messages", "gemini_generate"])
@pytest.mark.parametrize("status", [401, 403, 404, 429, 500, 503])
def test_each_provider_error_format_is_parsed(api_format, status):
    assert classify_body(status, FORMATS[api_format].build_error(status, "No.")) == "free"


MESSAGES = [
    "Invalid schema for function 'list_users'",
    "Invalid schema for function 'list_blocked_users'",
    "content_filter guardrail moderation policy violation",
    "Request timed out: connection reset by peer",
    "litellm.BadRequestError: Bedrock validation errors detected",
]


@pytest.mark.parametrize("status", [200, 400, 403, 422, 429, 500, 503])
@pytest.mark.parametrize("kind", [None, "invalid_request_error", "server_error", "content_filter"])
def test_the_message_does_not_change_the_classification(status, kind):
    assert (
        len({classify_body(status, build_openai_error(message, kind)) for message in MESSAGES}) == 1
    )


@pytest.mark.parametrize(
    ("status", "error_type", "expected"),
    [
        (400, "ValidationException:http://example.com/timeout/", "free"),
        (500, "InternalServerException", "free"),
        (424, "ModelTimeoutException", "billed"),
        (400, "", None),
    ],
)
def test_bedrock_errors_are_classified_by_their_header(status, error_type, expected):
    assert classify_body(status, {"message": "No."}, error_type) == expected


@pytest.mark.parametrize(
    ("body", "is_from_app", "max_seconds"),
    [
        (build_openai_error("No."), False, 600),
        (build_openai_error("No."), True, 2),
        (build_openai_error("No.", code="400"), True, 2),
        (build_openai_error("No.", param="tools[0]"), True, 600),
        (build_openai_error("No.", code="context_length_exceeded"), True, 600),
        ({"detail": "No."}, True, 0.1),
        (build_relayed_error(400, "No."), False, 0.1),
    ],
)
def test_elapsed_time_decides_only_a_400_without_a_specific_field(body, is_from_app, max_seconds):
    fields = parse_error_fields(400, body)
    for seconds in (0, 0.1, 0.11, 2, 2.1, 600):
        is_free = is_failure_unbilled(
            400, fields, seconds, is_unauthenticated=False, is_from_app=is_from_app
        )
        assert is_free is (seconds <= max_seconds)
