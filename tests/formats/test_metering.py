import gzip
import json
import re
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from payonce.formats import API_FORMATS, resolve_endpoint
from payonce.formats.meter import ResponseMeter
from payonce.formats.parse_state import ResponseParseState
from payonce.testing.calls import parse_call
from payonce.testing.mock_response import build_response
from payonce.testing.prompt_cache import MockPromptCache
from payonce.testing.replies import render_reply
from payonce.testing.scripts import MockBehaviour
from tests.asgi.sample_requests import GENERATIONS, STREAMS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)
split_fractions = st.lists(st.floats(0, 1), max_size=40)
# Text that looks like the framing around it.
FRAMING_LIKE_TEXT = 'a"}]\\\n\ndata: [DONE]\r\n{é😀\\'


def render_mock_response(name, **script):
    body, target = GENERATIONS[name]
    path, _, query = target.partition("?")
    call = parse_call(path, query, {}, json.dumps(body).encode())
    behaviour = MockBehaviour(
        **{"text": FRAMING_LIKE_TEXT, "reasoning": "Hm.", "cache_read_tokens": 4} | script
    )
    chunks = render_reply(build_response(call, behaviour, 1, MockPromptCache())).chunks
    return resolve_endpoint(path).api_format, b"".join(chunks)


def run_meter(api_format, data, fractions=(), encoding="", **options):
    meter = ResponseMeter(api_format, encoding, buffer_limit=1 << 20, **options)
    ends = [0, *sorted(int(fraction * len(data)) for fraction in fractions), len(data)]
    meter.forwarded = b"".join(meter.feed(data[a:b]) for a, b in pairwise(ends)) + meter.end()
    return meter


def encode_sse(*events):
    return b"".join(b"data: %s\n\n" % json.dumps(event).encode() for event in events)


@pytest.mark.parametrize("name", GENERATIONS)
@seeded
@given(split_fractions, st.sampled_from(["", "gzip"]))
def test_chunk_boundaries_do_not_change_the_parse_result(name, fractions, encoding):
    api_format, data = render_mock_response(name)
    meter = run_meter(api_format, gzip.compress(data) if encoding else data, fractions, encoding)
    usage = meter.usage
    assert (usage.input_tokens, usage.output_tokens, usage.cache_read_tokens) == (14, 5, 4)
    assert (meter.uncacheable_reason, meter.body) == (None, data)


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
@seeded
@given(split_fractions | st.just([n / 2000 for n in range(2000)]))
def test_hide_usage_removes_only_the_usage_chunk(line_end, fractions):
    api_format, data = render_mock_response("chat")
    events = (b": comment\n\n" + data).replace(b"\n", line_end).split(line_end * 2)
    expected = (line_end * 2).join(event for event in events if b"prompt_tokens" not in event)
    meter = run_meter(api_format, (line_end * 2).join(events), fractions, hide_usage=True)
    assert meter.forwarded == meter.body == expected
    assert (meter.usage.output_tokens, meter.uncacheable_reason) == (5, None)


@pytest.mark.parametrize("name", STREAMS)
def test_truncated_stream_is_never_reported_as_complete(name):
    api_format, data = render_mock_response(name)
    last_event = data.removesuffix(b"data: [DONE]\n\n").removesuffix(b"event: done\n").rstrip()
    for end in range(0, len(last_event), 3):
        meter = run_meter(api_format, data[:end])
        assert meter.uncacheable_reason is not None, end
        assert meter.usage is None or meter.usage.output_tokens == 5, end


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("chat", encode_sse({"error": {"message": "x"}})),
        ("chat", encode_sse({"choices": [{"finish_reason": "error"}]})),
        ("chat", b"event: error\ndata: overloaded\n\n"),
        ("messages", encode_sse({"type": "error", "error": {"type": "overloaded_error"}})),
        ("responses", encode_sse({"type": "response.failed", "response": {"status": "failed"}})),
        ("gemini_sse", encode_sse({"error": {"code": 500}})),
    ],
)
def test_error_event_makes_a_complete_stream_uncacheable(name, error):
    api_format, data = render_mock_response(name)
    assert (
        run_meter(api_format, error + data).uncacheable_reason
        == run_meter(api_format, data + error).uncacheable_reason
        == "error"
    )


@pytest.mark.parametrize("name", GENERATIONS)
def test_observed_output_tokens_is_an_upper_estimate(name):
    api_format, data = render_mock_response(name, text="one two three four five " * 200, events=200)
    meter = run_meter(api_format, data)
    assert 1000 <= meter.observed_output_tokens <= 2500
    assert not meter.failed_before_output


@pytest.mark.parametrize("name", STREAMS)
def test_failed_before_output_is_false_after_output(name):
    def has_failed_before_output(after):
        script = {"text": "word " * 20, "events": 20, "reasoning": None, "error_after": after}
        return run_meter(*render_mock_response(name, **script)).failed_before_output

    assert (has_failed_before_output(0), has_failed_before_output(12)) == (True, False)


@pytest.mark.parametrize(("name", "after"), [("chat", 1), ("responses", 2)])
def test_initial_events_do_not_count_as_output(name, after):
    meter = run_meter(*render_mock_response(name, error_after=after))
    assert meter.failed_before_output
    assert meter.state.response_id.endswith("1")


def test_an_error_after_reported_usage_is_not_before_output():
    assert not run_meter(*render_mock_response("messages", error_after=1)).failed_before_output


def test_queued_job_has_no_usage():
    job = {"id": "resp_1", "status": "queued", "usage": {"input_tokens": 0, "output_tokens": 0}}
    meter = run_meter(API_FORMATS["openai_responses"], json.dumps(job).encode())
    assert (meter.state.is_running, meter.usage) == (True, None)


def build_search_item(kind="search"):
    return {"type": "web_search_call", "action": {"type": kind}}


def build_done_event(item):
    return {"type": "response.output_item.done", "item": item}


def build_completed_event(**response):
    return {"type": "response.completed", "response": {"usage": {"input_tokens": 1}, **response}}


def build_grounded_event(*queries):
    candidate = {"groundingMetadata": {"webSearchQueries": queries}, "finishReason": "STOP"}
    return {"candidates": [candidate], "usageMetadata": {"promptTokenCount": 1}}


def build_interaction(**counts):
    tools = [{"type": kind, "count": count} for kind, count in counts.items()]
    return {"usage": {"total_input_tokens": 1, "grounding_tool_count": tools}}


@pytest.mark.parametrize(
    ("api_format", "response", "expected"),
    [
        ("openai_responses", [build_completed_event()], None),
        (
            "openai_responses",
            [
                build_completed_event(
                    output=[
                        build_search_item(),
                        build_search_item("open_page"),
                        build_search_item(),
                    ]
                )
            ],
            2,
        ),
        (
            "openai_responses",
            [
                build_done_event(build_search_item()),
                build_completed_event(output=[build_search_item()]),
            ],
            1,
        ),
        (
            "openai_responses",
            [
                build_done_event(build_search_item()),
                build_done_event(build_search_item()),
                build_completed_event(output=[]),
            ],
            2,
        ),
        (
            "openai_responses",
            [
                build_completed_event(
                    output=[build_search_item()], tool_usage={"web_search": {"num_requests": 3}}
                )
            ],
            3,
        ),
        ("gemini_generate", build_grounded_event("a", "b", "a", ""), 2),
        (
            "gemini_generate",
            [build_grounded_event("a"), build_grounded_event("a", "b"), build_grounded_event()],
            2,
        ),
        ("gemini_interactions", build_interaction(google_search=2, google_maps=5), 2),
        (
            "openai_chat",
            {"usage": {"prompt_tokens": 1, "server_tool_use_details": {"web_search_requests": 2}}},
            2,
        ),
    ],
)
def test_each_web_search_is_counted_once(api_format, response, expected):
    data = encode_sse(*response) if isinstance(response, list) else json.dumps(response).encode()
    assert run_meter(API_FORMATS[api_format], data).usage.web_searches == expected


@pytest.mark.parametrize("name", ["chat", "messages", "responses"])
@pytest.mark.parametrize("events_per_chunk", [1, 2, 100])
def test_text_event_fast_path_matches_read_event(name, events_per_chunk, monkeypatch):
    api_format, data = render_mock_response(name, text="one two  three " * 20, events=30)
    ends = [match.end() for match in re.finditer(b"\n\n", data)][::events_per_chunk]
    fractions = [(end + 0.5) / len(data) for end in ends]
    read_text_event = type(api_format).read_text_event
    results = []

    def record_result(*arguments):
        results.append(read_text_event(*arguments))
        return results[-1]

    monkeypatch.setattr(type(api_format), "read_text_event", record_result)
    fast = run_meter(api_format, data, fractions)
    monkeypatch.setattr(type(api_format), "read_text_event", lambda *_: False)
    general = run_meter(api_format, data)
    assert sum(results) >= 20
    assert fast.observed_output_tokens == general.observed_output_tokens
    assert fast.state == general.state
    assert fast.body == fast.forwarded == data


@pytest.mark.parametrize(
    "delta",
    [
        {"tool_calls": [{"index": 0, "function": {"arguments": '{"path": 1'}}]},
        {"content": None, "reasoning_content": "Hm"},
        {"content": "No", "refusal": "No"},
        {"content": [{"type": "text", "text": "Hi"}]},
        {"annotations": [{"type": "url_citation"}]},
        {},
    ],
)
def test_chat_delta_fast_path_matches_read_event(delta):
    api_format, event = API_FORMATS["openai_chat"], {"choices": [{"index": 1, "delta": delta}]}
    fast, general = ResponseParseState(), ResponseParseState()
    assert api_format.read_text_event(json.dumps(event).encode(), fast)
    api_format.read_event(event, general)
    assert fast == general


def test_embeddings_error_in_a_200_response_is_detected():
    meter = run_meter(API_FORMATS["openai_embeddings"], b'{"error": {"message": "x"}}')
    assert meter.uncacheable_reason == "error"


def test_repetitive_stream_is_within_the_compression_ratio_limit():
    event = b'data: {"id":"%s","choices":[{"delta":{"content":" la"}}]}\n\n' % (b"x" * 150)
    end = b'data: {"choices":[{"finish_reason":"stop"}]}\n\ndata: [DONE]\n\n'
    meter = ResponseMeter(API_FORMATS["openai_chat"], "gzip", hide_usage=True)
    assert meter.feed(gzip.compress(event * 30_000 + end)) == event * 30_000 + end
    assert meter.uncacheable_reason is None
