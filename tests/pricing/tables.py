"""The price table that is bundled with the installed LiteLLM."""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from payonce import Settings
from payonce.config.policy import Policy
from payonce.pricing.prices import PriceResolver, PriceTable

BUNDLED = PriceTable(Settings(dir=Path(__file__).with_name("no-refreshed-table")))
PRICES = PriceResolver(Policy(), BUNDLED)


@cache
def load_litellm_table():
    directory = Path(find_spec("litellm").origin).parent
    return json.loads((directory / "model_prices_and_context_window_backup.json").read_bytes())
