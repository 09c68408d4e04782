"""Pricing a random request or response returns an amount or None, and never raises."""

import contextlib
import json
import random
import re
from pathlib import Path

import msgspec
import pytest

from payonce import formats
from payonce.formats import API_FORMATS
from payonce.formats.error_billing import classify_error_billing, parse_error_fields
from payonce.formats.meter import ResponseMeter
from payonce.formats.usage import TokenUsage
from payonce.formats.values import InvalidBodyError
from payonce.pricing.cost import estimate_usage_cost, resolve_cost
from payonce.pricing.estimate import estimate_request_cost, parse_pricing_options
from tests.pricing.tables import PRICES

ROUNDS = 20
SCALARS = [None, True, 0, 3, -1, 2.5, 1e300, 10**30, "", "7"]
PRICE = PRICES.find_price("claude-sonnet-4-5")


def list_field_names(api_format):
    """Every name that the format's adapter looks for."""
    files = {
        Path(formats.__file__).with_name(name) for name in ("usage.py", "openai_responses_tools.py")
    }
    for kind in type(api_format).__mro__[:-2]:
        files.add(
            Path(formats.__file__).parent
            / f"{kind.__module__.removeprefix('payonce.formats.').replace('.', '/')}.py"
        )
    return sorted({word for file in files for word in re.findall(r'"([\w.-]+)"', file.read_text())})


def build_random_value(rng, field_names, depth):
    choice = rng.random()
    if depth == 0 or choice < 0.25:
        return rng.choice(SCALARS) if rng.random() < 0.6 else rng.choice(field_names)
    if choice < 0.45:
        return [build_random_value(rng, field_names, depth - 1) for _ in range(2)]
    return {
        rng.choice(field_names): build_random_value(rng, field_names, depth - 1)
        for _ in range(12 // depth + 6)
    }


@pytest.mark.slow
@pytest.mark.parametrize("name", API_FORMATS)
def test_random_values_in_known_fields_never_raise(name):
    api_format = API_FORMATS[name]
    field_names = list_field_names(api_format)
    rng = random.Random(name)
    for _ in range(ROUNDS):
        document = {
            word: build_random_value(rng, field_names, rng.choice([0, 1, 2, 2]))
            for word in rng.sample(field_names, 50)
        }
        data = json.dumps(document).encode()
        for framed in (data, b"data: %s\n\n" % data):
            meter = ResponseMeter(api_format)
            meter.feed(framed)
            meter.end()
            assert meter.observed_output_tokens >= 0
            if usage := meter.running_usage:
                cost = resolve_cost(usage, PRICE, PRICES, billed_output=True)
                assert (
                    min(cost.nanos if cost else 0, estimate_usage_cost(usage, PRICE, PRICES)) >= 0
                )
                assert msgspec.convert(msgspec.to_builtins(usage), TokenUsage) == usage
        assert classify_error_billing(400, parse_error_fields(400, data)) in (
            "free",
            "billed",
            None,
        )
        with contextlib.suppress(InvalidBodyError):
            api_format.matches_body(document)
            scan = api_format.scan_request(document)
            parse_pricing_options(api_format, document, scan, "m")
            cold = estimate_request_cost(api_format, document, scan, PRICE, PRICES)
            assert cold.cost is None or cold.cost >= 0
