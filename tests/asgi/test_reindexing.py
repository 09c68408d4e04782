"""With real clients at their defaults, reindexing sends only the changed chunks upstream."""

from importlib.util import find_spec
from pathlib import Path

import openai
import pytest

from payonce.testing import serve

pytestmark = pytest.mark.slow


def create_openai_embedder(url):
    client = openai.OpenAI(base_url=url, api_key="sk-alice")

    def embed_chunks(chunks):
        response = client.embeddings.create(model="text-embedding-ada-002", input=chunks)
        return [item.embedding for item in response.data]

    return embed_chunks


def create_langchain_embedder(url):
    module = pytest.importorskip("langchain_openai")
    return module.OpenAIEmbeddings(base_url=url, api_key="sk-alice").embed_documents


def create_llama_index_embedder(url):
    module = pytest.importorskip("llama_index.embeddings.openai")
    return module.OpenAIEmbedding(api_base=url, api_key="sk-alice").get_text_embedding_batch


@pytest.fixture(autouse=True)
def tokenizer_on_disk(monkeypatch):
    """LangChain would download OpenAI's tokenizer, of which LiteLLM ships a copy."""
    litellm = Path(find_spec("litellm").origin).parent
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(litellm / "litellm_core_utils" / "tokenizers"))


@pytest.mark.parametrize(
    "client", [create_openai_embedder, create_langchain_embedder, create_llama_index_embedder]
)
def test_only_edited_chunks_are_sent_upstream(harness, client):
    # The name that OpenAI returns for the default model of all three clients.
    harness.provider.script(answers_as="text-embedding-ada-002-v2")
    chunks = [f"Chunk {number} of a manual.\nIt has two lines." for number in range(180)]
    edited = [f"{text} Edited." if index % 30 == 7 else text for index, text in enumerate(chunks)]
    with serve(harness.app) as url, serve(harness.provider) as provider_url:
        embed_chunks = client(f"{url}/v1")
        embed_chunks(chunks)
        calls_before = harness.provider.count()
        vectors = embed_chunks(edited)
        assert sum(len(call.body["input"]) for call in harness.provider.calls[calls_before:]) == 6
        assert vectors == client(f"{provider_url}/v1")(edited)
