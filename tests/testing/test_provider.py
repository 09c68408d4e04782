import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import anthropic
import botocore.session
import httpx
import openai
import pytest
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import ClientError, EventStreamError
from google import genai
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from payonce.testing import Clock, Provider, serve

pytestmark = pytest.mark.slow

HI = [{"role": "user", "content": "Hi"}]
CONVERSE_HI = [{"role": "user", "content": [{"text": "Hi"}]}]
CHAT = "/v1/chat/completions"
FULL_SCRIPT = {
    "text": "Hello there",
    "reasoning": "Hmm",
    "input_tokens": 100,
    "output_tokens": 20,
    "cache_read_tokens": 60,
    "cache_write_tokens": 30,
}
FINISHES = ["stop", "length", "refusal", "tool_call"]


@pytest.fixture
def gpt(provider):
    with openai.OpenAI(base_url=f"{provider.url}/any/v1", api_key="k", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(provider):
    with anthropic.Anthropic(base_url=provider.url, api_key="k", max_retries=0) as client:
        yield client


@pytest.fixture
def gemini(provider):
    with genai.Client(api_key="k", http_options={"base_url": provider.url}) as client:
        yield client


@pytest.fixture
def bedrock(provider):
    config = Config(signature_version=UNSIGNED, retries={"total_max_attempts": 1})
    return botocore.session.Session().create_client(
        "bedrock-runtime", "us-east-1", endpoint_url=provider.url, config=config
    )


def post_json(provider, path=CHAT, **body):
    return httpx.post(provider.url + path, json={"model": "m", **body}, timeout=30)


def test_clock_advances_only_manually():
    clock = Clock(datetime(1970, 1, 2))
    clock.advance(1.5)
    assert clock() == 86401.5
    clock.set(7)
    assert clock() == 7


def test_package_imports_no_code_under_test():
    code = (
        "import sys, payonce; before = set(sys.modules); import payonce.testing;"
        "print(*(set(sys.modules) - before))"
    )
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    ours = [name for name in loaded if name.startswith(("payonce", "litellm"))]
    assert all(name.startswith("payonce.testing") for name in ours)


def test_calls_are_recorded_with_serial_numbers():
    with Provider() as provider:
        first, second = post_json(provider), post_json(provider, model="other")
        assert httpx.get(f"{provider.url}/v1/models").json()["object"] == "list"
    assert first.json()["choices"][0]["message"]["content"] == "Answer 1."
    assert first.json()["usage"] == {
        "prompt_tokens": 10,
        "completion_tokens": 5,
        "total_tokens": 15,
    }
    assert (second.json()["id"], second.headers["x-request-id"]) == ("chatcmpl-2", "req_2")
    assert (provider.count(), provider.count("other")) == (2, 1)
    assert (provider.calls[0].family, provider.calls[0].body) == ("openai_chat", {"model": "m"})


def test_record_false_only_counts_calls():
    provider = Provider(record=False)
    with serve(provider) as url:
        httpx.post(url + CHAT, json={})
    assert (provider.count(), provider.calls) == (1, [])


@pytest.mark.parametrize("raw", [b"", b"[]", b"{", b'{"a": "\xff"}', b'{"a": "\\ud800"}'])
def test_non_object_body_is_recorded_with_status_400(provider, raw):
    assert httpx.post(provider.url + CHAT, content=raw).status_code == 400
    assert [(call.raw, call.body) for call in provider.calls] == [(raw, None)]


def test_first_matching_script_is_used(provider):
    provider.script("a", times=1, status=503)
    provider.script(times=2, status=429)
    assert [post_json(provider, model=m).status_code for m in "baaa"] == [429, 503, 429, 200]


def test_misspelt_behaviour_is_an_error(provider):
    with pytest.raises(TypeError, match="stauts"):
        provider.script(stauts=503)
    with pytest.raises(ValueError, match="finish"):
        provider.script(finish="done")


def test_openai_sdk_parses_chat(provider, gpt):
    provider.script(**FULL_SCRIPT)
    response = ChatCompletion.model_validate(post_json(provider).json())
    assert response.choices[0].message.content == "Hello there"
    assert response.usage.prompt_tokens == 100
    assert response.usage.prompt_tokens_details.cached_tokens == 60
    assert response.usage.completion_tokens_details.reasoning_tokens == 10

    arguments = {"model": "m", "messages": HI, "stream": True}
    chunks = list(gpt.chat.completions.create(**arguments))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello there"
    assert not any(chunk.usage for chunk in chunks)
    *_, last = gpt.chat.completions.create(**arguments, stream_options={"include_usage": True})
    assert last.usage == response.usage


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_openai_sdk_parses_completions(provider, gpt):
    provider.script(text="Hello there", events=4)
    assert gpt.completions.create(model="m", prompt="Hi").choices[0].text == "Hello there"
    chunks = gpt.completions.create(model="m", prompt="Hi", stream=True)
    assert [chunk.choices[0].text for chunk in chunks] == ["He", "llo", " th", "ere", ""]


@pytest.mark.parametrize("finish", FINISHES)
def test_responses_match_the_sdks_schema(provider, gpt, finish):
    provider.script(**FULL_SCRIPT, finish=finish)
    response = Response.model_validate(post_json(provider, "/v1/responses").json())
    assert response.usage.input_tokens_details.cached_tokens == 60
    assert response.output[0].encrypted_content
    schema = TypeAdapter(ResponseStreamEvent)
    for event in gpt.responses.create(model="m", input="Hi", stream=True):
        schema.validate_python(event.to_dict())
    with gpt.responses.stream(model="m", input="Hi") as stream:
        *_, last = stream
    assert last.type == f"response.{response.status}"
    assert last.response.output_text == response.output_text


def test_embedding_depends_only_on_its_input(gpt):
    packed = gpt.embeddings.create(model="e", input=["a", "b"]).data
    [alone] = gpt.embeddings.create(model="e", input="b", encoding_format="float").data
    assert packed[0].embedding != packed[1].embedding == alone.embedding


@pytest.mark.parametrize("finish", FINISHES)
def test_anthropic_sdk_parses_messages(provider, claude, finish):
    provider.script(**FULL_SCRIPT, finish=finish)
    arguments = {"model": "m", "messages": HI, "max_tokens": 50}
    non_streaming = anthropic.types.Message.model_validate(
        claude.messages.create(**arguments).to_dict()
    )
    with claude.messages.stream(**arguments) as stream:
        streamed = stream.get_final_message()
    for response in (non_streaming, streamed):
        usage = response.usage
        assert (usage.input_tokens, usage.cache_read_input_tokens) == (10, 60)
        assert (usage.output_tokens, response.stop_reason) == (20, non_streaming.stop_reason)
        assert response.content[0].signature
        assert response.content[1].type == ("tool_use" if finish == "tool_call" else "text")


def test_gemini_sdk_parses_generate_content(provider, gemini):
    provider.script("g", **FULL_SCRIPT)
    response = gemini.models.generate_content(model="g", contents="Hi")
    usage = response.usage_metadata
    assert response.text == "Hello there"
    assert (usage.prompt_token_count, usage.cached_content_token_count) == (100, 60)
    assert usage.candidates_token_count + usage.thoughts_token_count == 20
    chunks = list(gemini.models.generate_content_stream(model="g", contents="Hi"))
    assert "".join(chunk.text or "" for chunk in chunks) == "Hello there"
    assert chunks[-1].usage_metadata == usage
    assert len(post_json(provider, "/v1beta/models/g:streamGenerateContent").json()) == len(chunks)


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_gemini_sdk_parses_interactions(provider, gemini):
    provider.script(**FULL_SCRIPT)
    response = gemini.interactions.create(model="g", input="Hi")
    assert (response.status, response.usage.total_cached_tokens) == ("completed", 60)
    *_, last = gemini.interactions.create(model="g", input="Hi", stream=True)
    assert last.event_type == "interaction.completed"


def test_botocore_parses_converse(provider, bedrock):
    provider.script("vendor.model:0", **FULL_SCRIPT)
    arguments = {"modelId": "vendor.model:0", "messages": CONVERSE_HI}
    response = bedrock.converse(**arguments)
    assert response["output"]["message"]["content"][1] == {"text": "Hello there"}
    assert (response["usage"]["inputTokens"], response["usage"]["cacheReadInputTokens"]) == (10, 60)
    events = list(bedrock.converse_stream(**arguments)["stream"])
    deltas = [e["contentBlockDelta"]["delta"] for e in events if "contentBlockDelta" in e]
    assert "".join(delta.get("text", "") for delta in deltas) == "Hello there"
    assert events[-1]["metadata"]["usage"] == response["usage"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "model",
    ["openai/m", "anthropic/m", "gemini/m", "bedrock/converse/m", "openai/responses/m"],
)
def test_litellm_parses_every_format(provider, model):
    os.environ.setdefault("LITELLM_LOCAL_MODEL_COST_MAP", "True")
    import litellm

    provider.script(**FULL_SCRIPT)
    arguments = {"model": model, "messages": HI, "api_base": provider.url, "api_key": "k"}
    if model.startswith("bedrock"):
        arguments |= {
            "aws_region_name": "us-east-1",
            "aws_access_key_id": "id",
            "aws_secret_access_key": "secret",
        }
    response = litellm.completion(**arguments)
    assert response.choices[-1].message.content == "Hello there"
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (100, 20)
    chunks = litellm.completion(**arguments, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "Hello there"


def test_rerank_results_are_sorted_by_score(provider):
    response = post_json(provider, "/v2/rerank", query="q", documents=list("abc"), top_n=2).json()
    best, second = response["results"]
    assert best["relevance_score"] >= second["relevance_score"]
    assert response["meta"]["billed_units"] == {"search_units": 1}


def test_each_sdk_parses_error_responses(provider, gpt, claude, gemini, bedrock):
    provider.script(status=429)
    with pytest.raises(openai.RateLimitError):
        gpt.chat.completions.create(model="m", messages=HI)
    with pytest.raises(anthropic.RateLimitError):
        claude.messages.create(model="m", messages=HI, max_tokens=5)
    with pytest.raises(genai.errors.ClientError, match="RESOURCE_EXHAUSTED"):
        gemini.models.generate_content(model="m", contents="Hi")
    with pytest.raises(ClientError, match="ThrottlingException"):
        bedrock.converse(modelId="m", messages=CONVERSE_HI)


def test_each_sdk_raises_on_an_error_inside_a_stream(provider, gpt, claude, gemini, bedrock):
    provider.script(error_after=2)
    with pytest.raises(openai.APIError, match="stream failed"):
        list(gpt.chat.completions.create(model="m", messages=HI, stream=True))
    with pytest.raises(anthropic.APIError, match="stream failed"):
        list(claude.messages.create(model="m", messages=HI, max_tokens=5, stream=True))
    with pytest.raises(genai.errors.APIError, match="stream failed"):
        list(gemini.models.generate_content_stream(model="m", contents="Hi"))
    with pytest.raises(EventStreamError, match="stream failed"):
        list(bedrock.converse_stream(modelId="m", messages=CONVERSE_HI)["stream"])


@pytest.mark.parametrize("gzip", [False, True])
def test_cut_after_drops_connection(provider, gzip):
    provider.script(cut_after=2, gzip=gzip)
    lines = []
    with (
        httpx.stream("POST", provider.url + CHAT, json={"stream": True}) as response,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        lines.extend(filter(None, response.iter_lines()))
    assert len(lines) == 2
    with pytest.raises(httpx.RemoteProtocolError):
        post_json(provider)


def test_hung_call_completes_after_release(provider):
    provider.script(hang=True)
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(post_json, provider) for _ in range(2)]
        provider.wait_for(2)
        with pytest.raises(httpx.ReadTimeout):
            httpx.post(provider.url + CHAT, json={}, timeout=httpx.Timeout(30, read=0.05))
        assert not any(call.done() for call in calls)
        provider.release()
        assert [call.result().status_code for call in calls] == [200, 200]


def test_stalled_stream_resumes_after_release(provider):
    provider.script(hang_after=1)
    with httpx.stream("POST", provider.url + CHAT, json={"stream": True}) as response:
        chunks = response.iter_bytes()
        assert next(chunks).count(b"data:") == 1
        provider.release()
        assert b"".join(chunks).endswith(b"[DONE]\n\n")


def test_context_exit_releases_hung_calls():
    with ThreadPoolExecutor() as pool:
        with Provider() as provider:
            provider.script(hang=True)
            call = pool.submit(post_json, provider)
            provider.wait_for(1)
        assert call.result().status_code == 200


def test_wait_for_raises_on_timeout(provider):
    with pytest.raises(TimeoutError, match="0 of 1"):
        provider.wait_for(1, timeout=0)


def test_usage_can_be_withheld_or_replaced(provider):
    provider.script(times=1, usage=False, delay=0.01)
    provider.script(times=1, raw_usage={"odd": None})
    assert "usage" not in post_json(provider).json()
    assert post_json(provider).json()["usage"] == {"odd": None}


def test_gzip_is_used_only_when_accepted(provider):
    provider.script(gzip=True)
    assert post_json(provider).headers["content-encoding"] == "gzip"
    assert post_json(provider, stream=True).text.endswith("[DONE]\n\n")
    non_streaming = httpx.post(
        provider.url + CHAT, json={}, headers={"accept-encoding": "identity"}
    )
    assert "content-encoding" not in non_streaming.headers
    assert json.loads(non_streaming.content)["choices"]


def test_hint_is_rejected_by_name(provider):
    provider.script(reject_hints=True)
    assert post_json(provider, metadata={"cache_control": "mine"}).status_code == 200
    rejected = post_json(provider, prompt_cache_key="k")
    assert rejected.status_code == 400
    assert "prompt_cache_key" in rejected.text


def test_anthropic_prompt_cache_requires_long_hinted_prefix(provider):
    def get_cache_counts(text, **hint):
        system = [{"type": "text", "text": text, **hint}]
        usage = post_json(provider, "/v1/messages", system=system).json()["usage"]
        return usage["cache_creation_input_tokens"], usage["cache_read_input_tokens"]

    provider.script(prompt_cache=100)
    hint = {"cache_control": {"type": "ephemeral"}}
    assert get_cache_counts("x" * 400) == get_cache_counts("short", **hint) == (0, 0)
    assert get_cache_counts("x" * 400, **hint) == (100, 0)
    assert get_cache_counts("x" * 400, **hint) == (0, 100)


def test_openai_sdk_parses_media_responses(provider, gpt):
    images = gpt.images.generate(model="gpt-image-1", prompt="A cat", n=2)
    speech = gpt.audio.speech.create(model="tts-1", voice="alloy", input="Hi")
    transcription = gpt.audio.transcriptions.create(
        model="whisper-1", file=("a.mp3", speech.content)
    )
    assert (len(images.data), images.usage.output_tokens, transcription.usage.seconds) == (2, 5, 60)
    assert [call.model for call in provider.calls] == ["gpt-image-1", "tts-1", "whisper-1"]


def test_background_job_requests_are_counted_once(provider, gpt):
    provider.script(polls=1)
    job = gpt.responses.create(model="m", input="Hi", background=True)
    states = [job, gpt.responses.retrieve(job.id), gpt.responses.retrieve(job.id)]
    assert [state.status for state in states] == ["queued", "in_progress", "completed"]
    assert [bool(state.usage) for state in states] == [False, False, True]
    gpt.responses.delete(job.id)
    with pytest.raises(openai.NotFoundError):
        gpt.responses.retrieve(job.id)
    assert provider.count() == 1


def test_script_overrides_response_fields(provider):
    provider.script(times=1, answers_as="other", extra={"x": 1}, headers={"vary": "a"})
    provider.script(reject_fields=("seed",), error={"detail": "no"})
    response = post_json(provider)
    assert (response.json()["model"], response.json()["x"], response.headers["vary"]) == (
        "other",
        1,
        "a",
    )
    assert post_json(provider, seed=1).json() == {"detail": "no"}
