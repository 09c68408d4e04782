"""A provider behind a thin proxy, which has outages and knows the true cost of each call."""

import asyncio
import json
from dataclasses import dataclass

from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, StreamingResponse

# US dollars for a token of input and of output.
PRICES = {"gpt-5": (1.25e-6, 10e-6), "claude-sonnet-4-5": (3e-6, 15e-6)}
TOKENS_PER_SECOND = 60
MAX_OUTPUT_TOKENS = 16_000
PROXY_TIMEOUT = 60
OUTAGE_SECONDS = 300
# The start of each outage, in seconds from midnight.
OUTAGES = {"500": 9 * 3600, "502": 11 * 3600, "timeout": 14 * 3600, "overloaded": 16 * 3600}
# Each word counts as one token.
_SENTENCE = (
    "We looked at the report from last week and found that most of the new orders came from people "
    "who had bought something before , so the team will keep the same plan for now . "
)
_TOKENS = _SENTENCE.split()
DELTA_COUNT = 4


def build_text(token_count):
    sentence_count, word_count = divmod(token_count, len(_TOKENS))
    return _SENTENCE * sentence_count + " ".join(_TOKENS[:word_count]) + " "


@dataclass
class BilledCall:
    tenant: str
    model: str
    is_streamed: bool
    outage: str | None
    start_time: float
    # When a response that is not streamed is complete, whether or not the connection is open.
    completion_time: float
    cost: float = 0
    has_reported_usage: bool = False

    def add_cost(self, input_tokens, output_tokens):
        input_price, output_price = PRICES[self.model]
        self.cost += input_tokens * input_price + output_tokens * output_price


class BillingProvider:
    """Bills a timeout and every call that is not streamed in full, a stream for the tokens that it
    sent, and an error not at all. The proxy closes its upstream connection at a disconnect.

    The request header `x-output-tokens` gives the length of the response.
    """

    def __init__(self):
        self.calls = []

    def get_bill(self, tenant):
        return sum(call.cost for call in self.calls if call.tenant == tenant)

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        body = await request.json()
        now = asyncio.get_running_loop().time()
        output_tokens = int(request.headers["x-output-tokens"])
        input_tokens = body["messages"][0]["content"].count(" ") + 10
        outages = (name for name, start in OUTAGES.items() if 0 <= now - start < OUTAGE_SECONDS)
        call = BilledCall(
            tenant=request.headers["authorization"].split()[1],
            model=body["model"],
            is_streamed=body["stream"],
            outage=next(outages, None),
            start_time=now,
            completion_time=now + output_tokens / TOKENS_PER_SECOND,
        )
        self.calls.append(call)

        latency = 0.3
        if call.outage == "timeout":
            call.add_cost(input_tokens, output_tokens)
            latency = PROXY_TIMEOUT
            response = JSONResponse({"detail": "The provider timed out."}, 504)
        elif call.outage:
            response = _build_error_response(call)
        elif call.is_streamed:
            call.add_cost(input_tokens, 0)
            events = _generate_events(call, input_tokens, output_tokens)
            response = StreamingResponse(events, media_type="text/event-stream")
        else:
            call.add_cost(input_tokens, output_tokens)
            latency = call.completion_time - now
            response = JSONResponse(_build_response(call.model, input_tokens, output_tokens))
        try:
            await asyncio.wait_for(receive(), latency)
        except TimeoutError:
            call.has_reported_usage = not (call.outage or call.is_streamed)
            await response(scope, receive, send)


def _build_error_response(call):
    if call.outage == "502":
        return HTMLResponse("<h1>502 Bad Gateway</h1>", 502)
    error = {"type": "error", "error": {"type": "api_error", "message": "Internal error"}}
    if call.outage == "overloaded" and call.is_streamed:
        error["error"] = {"type": "overloaded_error", "message": "Overloaded"}
        return StreamingResponse(_yield_event(_format_event(error)), media_type="text/event-stream")
    return JSONResponse(error, 500 if call.outage == "500" else 529)


async def _generate_events(call, input_tokens, output_tokens):
    delta_tokens = output_tokens // DELTA_COUNT
    text = build_text(delta_tokens)
    first, delta, finish, usage = _build_stream_events(
        call.model, input_tokens, delta_tokens * DELTA_COUNT, text
    )
    yield first
    for _ in range(DELTA_COUNT):
        await asyncio.sleep(delta_tokens / TOKENS_PER_SECOND)
        call.add_cost(0, delta_tokens)
        yield delta
    await asyncio.sleep(0.01)
    yield finish
    await asyncio.sleep(0.01)
    call.has_reported_usage = True
    yield usage


async def _yield_event(event):
    """Starlette would read a list in a thread, during which virtual time would keep advancing."""
    yield event


def _format_event(data):
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def _build_response(model, input_tokens, output_tokens):
    if model.startswith("claude"):
        usage = {"input_tokens": input_tokens, "output_tokens": output_tokens}
        content = [{"type": "text", "text": build_text(output_tokens)}]
        return {"model": model, "content": content, "stop_reason": "end_turn", "usage": usage}
    choice = {
        "index": 0,
        "message": {"content": build_text(output_tokens)},
        "finish_reason": "stop",
    }
    usage = {"prompt_tokens": input_tokens, "completion_tokens": output_tokens}
    return {"model": model, "choices": [choice], "usage": usage}


def _build_stream_events(model, input_tokens, output_tokens, text):
    """Return a stream's first event, one delta, the finish reason and the final events."""
    response = _build_response(model, input_tokens, output_tokens)
    if model.startswith("claude"):
        message = {"model": model, "content": [], "usage": {"input_tokens": input_tokens}}
        delta = {"type": "text_delta", "text": text}
        final_delta = {
            "delta": {"stop_reason": "end_turn"},
            "usage": {"output_tokens": output_tokens},
        }
        return (
            _format_event({"type": "message_start", "message": message}),
            _format_event({"type": "content_block_delta", "index": 0, "delta": delta}),
            _format_event({"type": "message_delta", **final_delta}),
            _format_event({"type": "message_stop"}),
        )
    return (
        _format_event({"model": model, "choices": [{"index": 0, "delta": {"role": "assistant"}}]}),
        _format_event({"choices": [{"index": 0, "delta": {"content": text}}]}),
        _format_event({"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}),
        _format_event({"choices": [], "usage": response["usage"]}) + "data: [DONE]\n\n",
    )
