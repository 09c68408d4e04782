"""Makes each kind of LiteLLM call to the mock provider and converts the result to builtins."""

import asyncio
import inspect

import litellm

from payonce.litellm.patches import rust
from payonce.runtime.provider import get_only_runtime

MESSAGES = [{"role": "user", "content": "Hello"}]
CLAUDE = "anthropic/claude-sonnet-4-5"
GPT = "openai/gpt-4o-mini"

# The sync function, the async one, and their arguments.
CALL_KINDS = {
    "chat": ("completion", "acompletion", {"model": GPT, "messages": MESSAGES}),
    "chat_to_anthropic": ("completion", "acompletion", {"model": CLAUDE, "messages": MESSAGES}),
    "chat_to_gemini": (
        "completion",
        "acompletion",
        {"model": "gemini/gemini-2.5-flash", "messages": MESSAGES},
    ),
    "chat_to_bedrock": (
        "completion",
        "acompletion",
        {
            "model": "bedrock/converse/us.amazon.nova-lite-v1:0",
            "messages": MESSAGES,
            "aws_region_name": "us-east-1",
            "aws_access_key_id": "dummy",
            "aws_secret_access_key": "dummy",
        },
    ),
    "completions": (
        "text_completion",
        "atext_completion",
        {"model": "text-completion-openai/gpt-3.5-turbo-instruct", "prompt": "Hello"},
    ),
    "responses": ("responses", "aresponses", {"model": GPT, "input": "Hello"}),
    "responses_to_anthropic": ("responses", "aresponses", {"model": CLAUDE, "input": "Hello"}),
    "messages": (
        None,
        "anthropic_messages",
        {"model": CLAUDE, "messages": MESSAGES, "max_tokens": 50},
    ),
    "messages_to_openai": (
        None,
        "anthropic_messages",
        {"model": GPT, "messages": MESSAGES, "max_tokens": 50},
    ),
    "embeddings": (
        "embedding",
        "aembedding",
        {"model": "openai/text-embedding-3-small", "input": ["a", "b"]},
    ),
    "rerank": (
        "rerank",
        "arerank",
        {"model": "cohere/rerank-v3.5", "query": "q", "documents": ["a", "b"]},
    ),
}
TEXT_KINDS = [kind for kind in CALL_KINDS if kind not in ("embeddings", "rerank")]


def list_call_variants(kinds):
    return [
        (k, mode) for k in kinds for mode in ("sync", "async") if CALL_KINDS[k][mode == "async"]
    ]


def build_deployment(name, model, provider, **params):
    base = (
        provider.url
        if model.startswith(("anthropic", "cohere", "bedrock"))
        else f"{provider.url}/v1"
    )
    params = {"model": model, "api_base": base, "api_key": f"key-for-{name}", **params}
    return {"model_name": name, "litellm_params": params}


def to_builtin(value):
    return (
        value.model_dump(exclude_none=True, warnings=False)
        if hasattr(value, "model_dump")
        else value
    )


async def read_result(result):
    if inspect.isawaitable(result):
        result = await result
    if not hasattr(result, "__anext__"):
        return to_builtin(result)
    chunks = [to_builtin(chunk) async for chunk in result]
    return b"".join(chunks) if chunks and isinstance(chunks[0], bytes) else chunks


def run_function(target, name, **arguments):
    """Call a function of LiteLLM or of a Router, and read its complete result."""
    function = getattr(target, name)
    if name.startswith("a"):
        return asyncio.run(_call_and_flush_logs(function, arguments))
    result = function(**arguments)
    return (
        [to_builtin(chunk) for chunk in result] if arguments.get("stream") else to_builtin(result)
    )


def call(provider, kind="chat", mode="async", **extra):
    *names, arguments = CALL_KINDS[kind]
    connection = build_deployment("sdk", arguments["model"], provider)["litellm_params"]
    sampling = {"temperature": 0} if kind in TEXT_KINDS else {}
    return run_function(
        litellm, names[mode == "async"], **{**arguments, **connection, **sampling, **extra}
    )


async def _call_and_flush_logs(function, arguments):
    try:
        result = await read_result(function(**arguments))
        # Without the `rust` patch, only a logging task ends the attempt of a completed stream.
        is_unpatched = rust.PATCH.is_needed() and not rust.PATCH.is_enabled
        runtime = get_only_runtime() if arguments.get("stream") and is_unpatched else None
        async with asyncio.timeout(30):
            while runtime and await runtime.store.budget.list_reservations():
                await asyncio.sleep(0.005)
        return result
    finally:
        await wait_for_logs()


async def wait_for_logs():
    """LiteLLM logs in tasks, which must run before the event loop closes."""
    await asyncio.sleep(0.02)
