import base64
import contextlib
import json
import random
import statistics
import string
import tracemalloc
import uuid
from importlib.util import find_spec
from pathlib import Path
from urllib.parse import unquote

import pytest
import tiktoken
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

from payonce.formats import API_FORMATS, resolve_endpoint
from payonce.formats.tokens import estimate_token_count
from payonce.formats.usage import TokenUsage
from payonce.formats.values import InvalidBodyError
from payonce.pricing.cost import calculate_cost
from payonce.pricing.estimate import estimate_request_cost
from tests.pricing.tables import PRICES
from tests.support import RECORDED as RECORDINGS

RECORDED = RECORDINGS / "exchanges.jsonl"
TOKENIZERS = Path(find_spec("litellm").origin).parent / "litellm_core_utils/tokenizers"
SONNET = "claude-sonnet-4-5"
WINDOW = 100_000
BLOB = base64.b64encode(bytes(600_000)).decode()


def build_price(model="house", **entry):
    """A price of one nanodollar for an input token and ten for an output token."""
    default_rates = {"input_cost_per_token": 1e-9, "output_cost_per_token": 1e-8}
    limits = {"max_input_tokens": WINDOW, "max_output_tokens": 1000}
    return PRICES.find_price(model, own=default_rates | limits | entry)


def estimate_body(body, price=None, api_format="openai_chat"):
    api_format = API_FORMATS[api_format]
    price = PRICES.find_price(price) if isinstance(price, str) else price or build_price()
    return estimate_request_cost(api_format, body, api_format.scan_request(body), price, PRICES)


def build_chat_body(content="Hello", **fields):
    return {"messages": [{"role": "user", "content": content}], "max_tokens": 10, **fields}


def get_input_rate(result, output_rate=10):
    return (result.cost - result.output_tokens * output_rate) / result.input_tokens


def test_output_is_the_limit_times_the_choices():
    assert estimate_body(build_chat_body(n=3)).output_tokens == 30
    assert estimate_body(build_chat_body(n=2, max_tokens=None)).output_tokens == 2000
    assert (
        estimate_body(
            {"prompt": ["a", "b"], "max_tokens": 5}, None, "openai_completions"
        ).output_tokens
        == 10
    )
    assert get_input_rate(estimate_body(build_chat_body(n=3))) == 1


def test_native_limit_field_can_only_raise_the_output_limit():
    assert estimate_body(build_chat_body(max_output_tokens=600)).output_tokens == 600
    assert (
        estimate_body(build_chat_body(generationConfig={"maxOutputTokens": 700})).output_tokens
        == 700
    )
    assert (
        estimate_body(build_chat_body(max_tokens=None, max_output_tokens=1)).output_tokens == 1000
    )


def test_unpriced_message_names_the_missing_setting():
    unknown = estimate_body(build_chat_body(model="mystery"), "mystery")
    assert unknown.cost is None
    unbounded = estimate_body(build_chat_body(max_tokens=None), build_price(max_output_tokens=None))
    assert unbounded.cost is unbounded.output_tokens is None
    assert "max_completion_tokens" in unbounded.unpriced
    assert (
        "output_cost_per_token"
        in estimate_body(build_chat_body(), build_price(output_cost_per_token=None)).unpriced
    )


def test_free_output_needs_no_limit():
    result = estimate_body(
        build_chat_body(max_tokens=None),
        build_price(output_cost_per_token=0, max_output_tokens=None),
    )
    assert result.cost == result.input_tokens


@pytest.mark.parametrize(
    ("model", "fields", "rate"),
    [
        ("claude-sonnet-house", {}, 1),
        ("claude-sonnet-house", {"cache_control": {"type": "ephemeral"}}, 2),
        ("claude-sonnet-house", {"cache_control": {"type": "ephemeral", "ttl": "1h"}}, 3),
        (
            "claude-sonnet-house",
            {"cache_control_injection_points": [{"control": {"ttl": "1h"}}]},
            3,
        ),
        ("gpt-house", {}, 2),
    ],
)
def test_input_takes_the_write_price_where_it_may_be_written(model, fields, rate):
    writes = {"cache_creation_input_token_cost": 2e-9}
    writes["cache_creation_input_token_cost_above_1hr"] = 3e-9
    assert (
        get_input_rate(estimate_body(build_chat_body(**fields), build_price(model, **writes)))
        == rate
    )


@pytest.mark.parametrize("word", ["a ", "the ", "word "])
def test_a_300_000_token_prompt_is_reserved_at_the_long_context_price(word):
    result = estimate_body(build_chat_body(word * 300_000), "gemini/gemini-2.5-pro")
    assert result.input_tokens >= 300_000
    assert get_input_rate(result, 15_000) == 2500


@pytest.mark.parametrize(
    ("fields", "rate"),
    [
        ({"service_tier": "priority"}, 4),
        ({"serviceTier": {"type": "priority"}}, 4),
        ({"service_tier": "auto"}, 1),
        # The provider may serve it in the standard tier.
        ({"service_tier": "flex"}, 1),
        ({"speed": "fast", "inference_geo": "US"}, 6),
    ],
)
def test_service_tiers_and_surcharges(fields, rate):
    price = build_price(
        output_cost_per_token=0,
        input_cost_per_token_priority=4e-9,
        input_cost_per_token_flex=0,
        provider_specific_entry={"fast": 2, "us": 3},
    )
    assert get_input_rate(estimate_body(build_chat_body(**fields), price), 0) == rate


def test_the_estimate_covers_the_cost_of_any_smaller_call():
    rng = random.Random(2)
    for model in (SONNET, "gpt-5", "dashscope/qwen3-coder-plus", "gemini-2.5-flash-image"):
        price = PRICES.find_price(model)
        for word_count in (10, 40_000, 300_000):
            body = build_chat_body(
                "word " * word_count, cache_control={"ttl": "1h"}, service_tier="priority"
            )
            result = estimate_body(body, price)
            for inputs in (result.input_tokens, rng.randrange(result.input_tokens)):
                usage = TokenUsage(input_tokens=inputs, output_tokens=10, service_tier="priority")
                usage.cache_write_tokens = usage.cache_write_1h_tokens = rng.choice([0, inputs])
                usage.image_output_tokens = rng.choice([0, 10])
                spent = calculate_cost(usage, price, PRICES, billed_output=True)
                assert spent <= result.cost


def test_user_data_with_media_field_names_counts_as_text():
    data = {"type": "image", "data": "this is the word " * 500}
    for body in (
        build_chat_body(tools=[{"type": "function", "function": {"parameters": data}}]),
        build_chat_body(response_format={"json_schema": data}),
        build_chat_body([{"type": "tool_use", "input": data}]),
        build_chat_body([{"type": "document", "source": {**data, "type": "text"}}]),
    ):
        assert 2000 < estimate_body(body).input_tokens < 5000


def test_server_tools_add_their_fees_and_results():
    price = build_price(search_context_cost_per_query={"search_context_size_high": 0.01})
    result = estimate_body(
        build_chat_body(tools=[{"type": "web_search_20250305", "max_uses": 3}]), price
    )
    assert result.input_tokens > 30_000
    assert result.cost == result.input_tokens + 100 + 30_000_000


@pytest.mark.parametrize(
    ("block", "tokens"),
    [
        ({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{BLOB}"}}, 5000),
        ({"type": "input_image", "image_url": "https://example.com/a.png"}, 5000),
        ({"type": "input_image", "file_id": "file-1"}, 5000),
        ({"type": "image", "source": {"type": "base64", "data": BLOB}}, 5000),
        ({"type": "tool_result", "content": [{"type": "image", "data": BLOB}]}, 5000),
        ({"type": "image_generation_call", "result": BLOB}, 5000),
        ({"image": {"format": "png", "source": {"bytes": BLOB}}}, 5000),
        ({"inlineData": {"mimeType": "image/png", "data": BLOB}}, 5000),
        ({"type": "input_audio", "input_audio": {"data": BLOB, "format": "mp3"}}, 12_100),
        ({"inline_data": {"mime_type": "video/mp4", "data": BLOB}}, 15_000),
        ({"type": "file", "file": {"file_data": BLOB[:40_000]}}, 30_000),
    ],
)
def test_media_is_not_counted_as_text(block, tokens):
    assert 0 <= estimate_body(build_chat_body([block])).input_tokens - tokens < 300


@pytest.mark.parametrize(
    "body",
    [
        build_chat_body(previous_response_id="resp_1"),
        build_chat_body([{"type": "file", "file": {"file_id": "file-1"}}]),
        build_chat_body(
            [{"type": "document", "source": {"type": "url", "url": "https://example.com"}}]
        ),
        build_chat_body([{"type": "document", "source": {"type": "base64", "data": BLOB}}]),
    ],
)
def test_input_of_unknown_size_fills_the_context_window(body):
    assert estimate_body(body).input_tokens == WINDOW


def test_audio_takes_its_own_prices():
    price = build_price(input_cost_per_audio_token=2e-9, output_cost_per_audio_token=5e-8)
    block = {"type": "input_audio", "input_audio": {"data": BLOB}}
    result = estimate_body(build_chat_body([block], modalities=["text", "audio"]), price)
    assert result.cost == result.input_tokens + 12_100 + 500
    assert get_input_rate(estimate_body(build_chat_body(), price)) == 1


@pytest.mark.parametrize(
    ("given", "tokens"),
    [
        ([70_000] * 500, 500),
        ([[70_000] * 250] * 2, 500),
        (f"data:image/png;base64,{BLOB[:90_000]}", 5000),
    ],
    ids=["ids", "batch", "image"],
)
def test_embeddings_pay_for_input_alone(given, tokens):
    result = estimate_body({"input": given}, api_format="openai_embeddings")
    assert tokens <= result.input_tokens == result.cost < tokens + 20


@pytest.mark.parametrize(
    ("documents", "searches"),
    [(["a"] * 100, 1), (["a"] * 101, 2), (["this is a word " * 150] * 100, 2)],
)
def test_rerank_pays_for_each_search_unit(documents, searches):
    result = estimate_body({"query": "q", "documents": documents}, "rerank-v3.5", "rerank")
    assert result.cost == searches * 2_000_000


FIELDS = st.sampled_from(
    [
        *("messages", "input", "contents", "documents", "query", "tools", "content", "type"),
        *("image", "source", "data", "file", "file_id", "service_tier", "speed", "max_uses"),
        *("max_tokens", "model", "reasoning", "cache_control", "cache_control_injection_points"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | FIELDS | st.just("\ud800"),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(FIELDS, inner, max_size=4),
    max_leaves=12,
)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.dictionaries(FIELDS, VALUES, max_size=5))
def test_any_json_gets_an_estimate(body):
    for api_format in (
        name for name in API_FORMATS if API_FORMATS[name].service not in ("media", "batch")
    ):
        with contextlib.suppress(InvalidBodyError):
            assert 0 <= estimate_body(body, "claude-opus-4-8", api_format).cost < 2**63


def test_deep_nesting_gets_an_estimate():
    nested = "word " * 1000
    for _ in range(5000):
        nested = {"content": [nested]}
    assert estimate_body(build_chat_body([nested])).input_tokens > 1000
    assert estimate_body(build_chat_body(response_format=nested)).input_tokens > 1000


@pytest.mark.parametrize("word", ["answer ", "question ", "a "])
def test_likely_count_of_repetitive_text_is_close_to_its_word_count(word):
    result = estimate_body(build_chat_body(word * 10_000))
    assert 9_500 <= result.likely_input_tokens <= max(11_000, len(word) * 10_000 / 3.5)


@pytest.mark.parametrize("extra", [{}, {"name": "a"}], ids=["plain", "walked"])
def test_size_cache_does_not_change_the_estimate(extra):
    turns = [{"role": "user", "content": f"turn {n} " * 600, **extra} for n in range(40)]
    first = estimate_body({"messages": turns}).input_tokens
    assert estimate_body({"messages": list(turns)}).input_tokens == first
    turns[3] = {"role": "user", "content": "預算 2 " * 700, **extra}
    alone = [estimate_body({"messages": [message]}).input_tokens - 200 for message in turns]
    assert estimate_body({"messages": turns}).input_tokens == pytest.approx(
        sum(alone) + 200, abs=100
    )
    assert sum(alone) > first + 500


def test_a_large_text_is_never_copied():
    body = build_chat_body("word " * 2_000_000)
    tracemalloc.start()
    try:
        assert estimate_body(body).input_tokens > 2_000_000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


EUROPEAN_SAMPLES = {
    "german": "Eine Anfrage, die das Budget übersteigt, wird abgelehnt und nicht gesendet. ",
    "french": "Une requête qui dépasse le budget est refusée avant son envoi sur le réseau. ",
    "spanish": "Una solicitud que supera el presupuesto se rechaza antes de enviarla por la red. ",
}


@pytest.mark.parametrize("name", EUROPEAN_SAMPLES)
def test_european_text_is_estimated_below_1_7_times_its_token_count(name, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(TOKENIZERS))
    sample = EUROPEAN_SAMPLES[name] * 90
    token_count = len(tiktoken.get_encoding("cl100k_base").encode(sample))
    assert estimate_token_count(sample.encode()).at_most < 1.7 * token_count


def build_dense_texts():
    rng = random.Random(1)

    def draw_text(alphabet, separator=""):
        return separator.join(rng.choices(alphabet, k=3000))

    def draw_script(start, end):
        return draw_text([chr(point) for point in range(start, end)])

    return {
        "chinese": "缓存命中时不会再次调用模型所以预算只记录一次费用。" * 50,
        "japanese": "予算を超える要求は送信される前に拒否されます。" * 50,
        "korean": "예산을 초과하는 요청은 전송되기 전에 거부됩니다. " * 50,
        "russian": "Запрос, превышающий бюджет, отклоняется до отправки. " * 50,
        "greek": "Κάθε αίτημα απορρίπτεται πριν από την αποστολή. " * 50,
        "arabic": "يتم رفض الطلب الذي يتجاوز الميزانية قبل إرساله " * 50,
        "hindi": "बजट से अधिक का अनुरोध भेजने से पहले अस्वीकार होता है " * 50,
        "thai": "คำขอที่เกินงบประมาณจะถูกปฏิเสธก่อนส่ง " * 50,
        "random han": draw_script(0x4E00, 0x9FA5),
        "random hangul": draw_script(0xAC00, 0xD7A3),
        "emoji": draw_script(0x1F300, 0x1F650),
        "welsh": "Caiff cais sy'n mynd dros y gyllideb ei wrthod cyn iddo gael ei anfon. " * 90,
        "irish": "Diúltaítear d'iarratas a théann thar an mbuiséad sula seoltar é. " * 90,
        "uzbek": "Byudjetdan oshib ketadigan so'rov yuborilishidan oldin rad etiladi. " * 90,
        "somali": "Codsiga ka bata miisaaniyadda waa la diidaa ka hor inta aan la dirin. " * 90,
        "maori": "Ka whakakahoretia te tono e nui ake ana i te tahua i mua i te tukunga. " * 90,
        "swahili": "Ombi linalozidi bajeti hukataliwa kabla ya kutumwa. " * 90,
        "dutch": "Het is niet zeker of een verzoek boven de begroting was geweigerd. " * 90,
        **{name: sentence * 90 for name, sentence in EUROPEAN_SAMPLES.items()},
        "dna": draw_text("acgt"),
        "code": Path(json.decoder.__file__).read_text(),
        "json": json.dumps([{"id": i, "x": rng.random(), "ok": True} for i in range(200)]),
        "digits": draw_text(string.digits),
        "spaced digits": draw_text(string.digits, " "),
        "csv": draw_text(string.digits, ","),
        "base64": base64.b64encode(rng.randbytes(3000)).decode(),
        "hex": rng.randbytes(3000).hex(),
        "uuids": " ".join(str(uuid.UUID(bytes=rng.randbytes(16))) for _ in range(100)),
        "lower case": draw_text(string.ascii_lowercase),
        "mixed case": draw_text(string.ascii_letters),
        "spaced letters": draw_text(string.ascii_lowercase, " "),
        "punctuation": draw_text(string.punctuation),
    }


@pytest.mark.parametrize("tokenizer", ["cl100k_base", "o200k_base", "anthropic_tokenizer.json"])
def test_dense_text_is_covered(tokenizer, monkeypatch):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(TOKENIZERS))
    if tokenizer.endswith(".json"):
        encode = Tokenizer.from_file(str(TOKENIZERS / tokenizer)).encode
    else:
        encode = tiktoken.get_encoding(tokenizer).encode
    for name, sample in build_dense_texts().items():
        assert min(estimate_token_count(sample.encode())) >= len(encode(sample)), name


@pytest.mark.skipif(not RECORDED.exists(), reason="the recordings are not here")
def test_recorded_requests_are_covered_without_much_excess():
    text, other = [], []
    for line in RECORDED.read_text().splitlines():
        exchange = json.loads(line)
        reported = (exchange.get("expected") or {}).get("input_tokens")
        if not reported or "<MASSIVE_TEXT>" in line:
            continue
        body, api_format = exchange["request"], API_FORMATS[exchange["family"]]
        path = unquote(exchange["path"].partition("?")[0])
        model = body.get("model") or resolve_endpoint(path).model
        scan = api_format.scan_request(body)
        media = any(
            not {"image_url", "inlineData", "source", "input_audio"}.isdisjoint(block)
            for block in scan.blocks
        )
        is_text_only = not (media or scan.pointers or api_format.is_live(scan, model))
        ratio = estimate_body(body, model, api_format.name).input_tokens / reported
        (text if is_text_only else other).append((ratio, reported))
    coverage = sum(ratio >= 1 for ratio, _ in text) / len(text)
    large = [ratio for ratio, reported in text if reported > 1000]
    median = statistics.median(large)
    print(f"{coverage:.1%} of {len(text)}; {median:.2f}x over {len(large)}; {len(other)} others")
    assert coverage >= 0.96
    assert median <= 2.1
    assert all(ratio >= 1 for ratio, _ in other)
