"""The routes, tool types and finish reasons of the installed SDKs are all classified.

A failure after an SDK upgrade lists the new values. Classify each in the source or in this file.
"""

import re
from importlib.util import find_spec
from pathlib import Path
from typing import get_args, get_type_hints

import pytest
from anthropic.types.beta import BetaStopReason, BetaToolUnionParam
from google.genai import types as google_types
from openai.types.chat.chat_completion import Choice
from openai.types.responses import ToolParam
from openai.types.responses.response import IncompleteDetails

from payonce.formats import API_FORMATS, resolve_endpoint
from payonce.formats.free_routes import is_free_route
from payonce.formats.sockets import resolve_socket_formats

# These can start billed work and have no format, so `payonce serve` meters them as `unknown_route`.
GENERIC_ROUTES = {
    "openai": """
        /agents/automations /agents/automations/* /agents/automations/*/resume /agents/environments
        /agents/environments/*/files /agents/sessions /agents/sessions/* /agents/sessions/*/events
        /audio/voices /chatkit/sessions /containers /containers/*/files /content_provenance_checks
        /evals/*/runs /fine_tuning/alpha/graders/run /fine_tuning/jobs /fine_tuning/jobs/*/resume
        /live/sessions /live/sessions/*/accept /live/sessions/*/fork /live/sessions/*/attach
        /realtime/calls /realtime/calls/*/accept /realtime/client_secrets /realtime/sessions
        /realtime/transcription_sessions /realtime/translations/calls
        /realtime/translations/client_secrets /threads/runs /threads/*/runs
        /threads/*/runs/*/submit_tool_outputs /vector_stores /vector_stores/*
        /vector_stores/*/file_batches /vector_stores/*/files /vector_stores/*/files/*
        /vector_stores/*/search /videos/characters /conversations /conversations/*
    """,
    "anthropic": """
        /deployments /deployments/* /deployments/*/run /deployments/*/unpause /dreams /sessions
        /sessions/* /sessions/*/events /sessions/*/resources /sessions/*/resources/*
    """,
    "google.genai": """
        /auth_tokens /interactions/*/auth_tokens /cachedContents /fileSearchStores /*:importFile
        /*:uploadToFileSearchStore /tunedModels /tuningJobs /triggers /triggers/*/executions /voices
        /*/tuningJobs:validateReinforcementTuningReward /interactions/live
    """,
}
STAINLESS_POST = (
    r'self\._post\(\s*(?:path_template\(\s*)?f?"([^"?]+)',
    r'self\._get_api_list\(\s*(?:path_template\(\s*)?f?"([^"?]+)(?:(?!\n\n).)*?method="post"',
)
POST_PATTERNS = {
    "openai": STAINLESS_POST,
    "anthropic": STAINLESS_POST,
    "google.genai": (
        r"\n +(?:path|endpoint_url) = '([^'?]+)(?=(?:(?!def ).)*?'post', path)",
        r'method="POST",\s*path="([^"]+)',
    ),
}
SOCKET_PATTERNS = {
    "openai": (r'merge_raw_path = \(?\s*[\w.]+\(b"/"\)\s*\+ (?:b|path_template\()"([^"]+)',),
    "google.genai": (r"(/ws/google[^'?]+)", r"_LIVE_INTERACTIONS_PATH = '([^']+)"),
}
PARAMETER_VALUES = {
    "model": "models/veo-1",
    "completion_id": "chatcmpl-1",
    "method": "BidiGenerateContent",
}


def find_templates(package, patterns):
    directory = Path(find_spec(package).origin).parent
    paths = (directory if package == "google.genai" else directory / "resources").rglob("*.py")
    sources = [path.read_text() for path in paths]
    templates = set()
    for pattern in patterns:
        matches = {match for source in sources for match in re.findall(pattern, source, re.DOTALL)}
        assert matches or (package, pattern) == ("anthropic", STAINLESS_POST[1]), pattern
        templates |= matches
    return {"/" + re.sub(r"^/v1/|.*\{api_version\}+/", "", item).lstrip("/") for item in templates}


def build_path(template):
    def get_value(match):
        return PARAMETER_VALUES.get(match[1], match[1].removesuffix("_id") + "_1")

    path = "/v1" + re.sub(r"\{(\w+)\}", get_value, template)
    return path.replace("veo-1:predict", "imagen-1:predict") if path.endswith(":predict") else path


def find_unclassified(package, templates):
    return {re.sub(r"\{\w+\}", "*", item) for item in templates} - {
        *GENERIC_ROUTES[package].split()
    }


@pytest.mark.parametrize("package", POST_PATTERNS)
def test_every_sdk_post_route_is_either_metered_or_free(package):
    templates = find_templates(package, POST_PATTERNS[package])
    free = {item for item in templates if is_free_route(build_path(item))}
    with_format = {item for item in templates if resolve_endpoint(build_path(item))}
    assert free and with_format and not free & with_format
    assert find_unclassified(package, templates - free - with_format) == set()
    assert len(find_unclassified(package, free)) == len(free), "a paid route is listed as free"


@pytest.mark.parametrize(
    "path",
    [
        "/v1/conversations",
        "/v1/conversations/conv_1",
        "/v1/conversations/conv_1/restart",
        "/v2/assistants/1/sessions/1/message",
    ],
)
def test_a_path_that_another_provider_bills_is_not_free(path):
    assert not is_free_route(path)


@pytest.mark.parametrize("package", SOCKET_PATTERNS)
def test_every_sdk_socket_is_metered(package):
    templates = find_templates(package, SOCKET_PATTERNS[package])
    generic = {
        item
        for item in templates
        if not resolve_socket_formats(build_path(item), names_a_model=False)
    }
    assert find_unclassified(package, generic) == set()


def list_literals(annotation):
    if isinstance(annotation, str):
        return [annotation]
    return [value for argument in get_args(annotation) for value in list_literals(argument)]


def list_tool_types(union):
    hints = [get_type_hints(tool)["type"] for tool in get_args(union)]
    return {value for hint in hints for value in list_literals(hint)}


def list_server_tools(format_name, tool_types):
    """Version suffixes are removed, so that a new version of a server tool needs no change."""
    is_server_tool = API_FORMATS[format_name].is_server_tool
    return {re.sub(r"_[\d_]+$", "", name) for name in tool_types if is_server_tool({"type": name})}


@pytest.mark.parametrize("format_name", ["anthropic_messages", "openai_chat"])
def test_anthropic_server_tools_match_the_sdk(format_name):
    expected = {"advisor", "code_execution", "mcp_toolset", "web_fetch", "web_search"}
    assert list_server_tools(format_name, list_tool_types(BetaToolUnionParam)) == expected


def test_openai_server_tools_match_the_sdk():
    assert list_server_tools("openai_responses", list_tool_types(ToolParam)) == {
        *("clock", "code_interpreter", "file_search", "image_generation", "mcp", "video_read"),
        *("programmatic_tool_calling", "web_search", "web_search_preview"),
    }
    client_tool = {"type": "video_read", "execution": "client"}
    assert not API_FORMATS["openai_responses"].is_server_tool(client_tool)


def test_google_server_tools_match_the_sdk():
    is_server_tool = API_FORMATS["gemini_generate"].is_server_tool
    assert {name for name in google_types.Tool.model_fields if is_server_tool({name: {}})} == {
        *("code_execution", "enterprise_web_search", "exa_ai_search", "file_search", "google_maps"),
        *("google_search", "google_search_retrieval", "mcp_servers", "parallel_ai_search"),
        *("retrieval", "url_context"),
    }


# For each format: the SDK's finish reasons, and those that are deliberately left as `incomplete`.
FINISH_REASONS = {
    "openai_chat": (list_literals(Choice.model_fields["finish_reason"].annotation), ""),
    "openai_responses": (
        list_literals(IncompleteDetails.model_fields["reason"].annotation),
        "steered reasoning_deadline_exceeded",
    ),
    "anthropic_messages": (
        list_literals(BetaStopReason),
        "compaction schema_enforcement_failed server_timeout",
    ),
    "gemini_generate": (
        [reason.value for reason in google_types.FinishReason],
        """FINISH_REASON_UNSPECIFIED LANGUAGE OTHER MALFORMED_FUNCTION_CALL IMAGE_OTHER NO_IMAGE
        UNEXPECTED_TOOL_CALL TOO_MANY_TOOL_CALLS MISSING_THOUGHT_SIGNATURE MALFORMED_RESPONSE
        ESCALATION PUP_LIMITED_DISABLED""",
    ),
}


@pytest.mark.parametrize("format_name", FINISH_REASONS)
def test_finish_reasons_match_the_sdk(format_name):
    reasons, expected_incomplete = FINISH_REASONS[format_name]
    assert reasons
    incomplete = {
        item for item in reasons if API_FORMATS[format_name].map_finish_reason(item) == "incomplete"
    }
    assert incomplete == set(expected_incomplete.split())
