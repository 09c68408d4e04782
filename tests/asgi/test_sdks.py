"""The official SDKs, against uvicorn."""

from contextlib import ExitStack

import anthropic
import openai
import pytest
from google import genai
from starlette.exceptions import HTTPException

from payonce.testing import serve
from tests.support import build_chat_body

ZERO_TEMPERATURE = {"temperature": 0}


@pytest.fixture
def serve_harness(create_harness):
    with ExitStack() as stack:

        def serve_harness(**settings):
            harness = create_harness(cache_skip_streaming=False, **settings)
            harness.url = stack.enter_context(serve(harness.app))
            return harness

        yield serve_harness


def create_openai_client(url, key="sk-alice", **options):
    return openai.OpenAI(base_url=f"{url}/v1", api_key=key, **options)


def call_anthropic(url, **options):
    client = anthropic.Anthropic(base_url=url, api_key="sk-alice")
    return client.messages.create(
        model="claude-haiku-4-5",
        max_tokens=100,
        messages=build_chat_body()["messages"],
        extra_body=ZERO_TEMPERATURE,
        **options,
    )


def call_gemini(url, method):
    with genai.Client(api_key="sk-alice", http_options={"base_url": url}) as client:
        response = getattr(client.models, method)(
            model="gemini-2.5-flash", contents="Hi", config=ZERO_TEMPERATURE
        )
        return list(response) if method.endswith("stream") else response


def call_interactions(url, **options):
    with genai.Client(api_key="sk-alice", http_options={"base_url": url}) as client:
        response = client.interactions.create(
            model="gemini-2.5-flash", input="Hi", generation_config=ZERO_TEMPERATURE, **options
        )
        return list(response) if options else response


def call_responses(url, **options):
    return create_openai_client(url).responses.create(
        model="gpt-4o", input="Hi", **ZERO_TEMPERATURE, **options
    )


CALLS = {
    "chat": lambda url: create_openai_client(url).chat.completions.create(**build_chat_body()),
    "chat_stream": lambda url: list(
        create_openai_client(url).chat.completions.create(**build_chat_body(stream=True))
    ),
    "completions": lambda url: create_openai_client(url).completions.create(
        model="gpt-3.5-turbo-instruct", prompt="Hi", **ZERO_TEMPERATURE
    ),
    "responses": call_responses,
    "responses_stream": lambda url: list(call_responses(url, stream=True)),
    "embeddings": lambda url: create_openai_client(url).embeddings.create(
        model="text-embedding-3-small", input=["a", "b"]
    ),
    "messages": call_anthropic,
    "messages_stream": lambda url: list(call_anthropic(url, stream=True)),
    "gemini": lambda url: call_gemini(url, "generate_content"),
    "gemini_stream": lambda url: call_gemini(url, "generate_content_stream"),
    "interactions": call_interactions,
    "interactions_stream": lambda url: call_interactions(url, stream=True),
}
pytestmark = [
    pytest.mark.filterwarnings("ignore:Interactions usage", "ignore:deprecated"),
    pytest.mark.slow,
]


def dump_response(response):
    parts = response if isinstance(response, list) else [response]
    return [part.model_dump(exclude={"sdk_http_response"}, warnings=False) for part in parts]


@pytest.mark.parametrize("name", CALLS)
def test_an_sdk_reads_a_replay_exactly_as_it_read_the_original(serve_harness, name):
    harness = serve_harness(budget_total=10)
    harness.provider.script(reasoning="Hm.", cache_read_tokens=4)
    original, replayed = (
        dump_response(CALLS[name](harness.url)),
        dump_response(CALLS[name](harness.url)),
    )
    assert original == replayed != []
    assert harness.provider.count() == 1
    assert harness.attempt["settlement_state"] == "settled"


@pytest.mark.parametrize("name", ["chat", "responses_stream", "messages", "gemini", "interactions"])
def test_an_sdk_shows_a_refusal_and_does_not_retry_it(serve_harness, name):
    harness = serve_harness(budget_total=0)
    with pytest.raises(Exception, match=r"402.*exceed the total budget"):
        CALLS[name](harness.url)
    assert harness.read_column("delivery", "outcome") == ["refused"]


def test_hits_cost_nothing_and_stop_when_authorize_rejects_the_caller(serve_harness):
    def authorize(connection):
        if refusal:
            raise HTTPException(refusal)
        return connection.headers["authorization"]

    def get_completion_id(key="sk-alice"):
        with create_openai_client(harness.url, key, max_retries=0) as client:
            return client.chat.completions.create(**build_chat_body()).id

    harness, refusal = serve_harness(authorize=authorize), None
    (alice_id,) = {get_completion_id() for _ in range(10)}
    assert (len(harness.read_records("delivery")), len(harness.read_records("attempt"))) == (10, 1)
    assert get_completion_id("sk-bob") != alice_id
    for error in (openai.AuthenticationError, openai.RateLimitError):
        refusal = error.status_code
        with pytest.raises(error):
            get_completion_id()
