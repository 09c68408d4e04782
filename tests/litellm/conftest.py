import secrets

import litellm
import pytest
from litellm.integrations.custom_logger import CustomLogger

from payonce import Settings
from payonce.litellm import PayOnceCallback


class SpendLogger(CustomLogger):
    """Records whether LiteLLM logged each call as a cache hit, and at what cost."""

    def __init__(self):
        super().__init__()
        self.costs_by_call_id = {}

    def log_success_event(self, kwargs, response_obj, start_time, end_time):
        entry = (bool(kwargs.get("cache_hit")), kwargs.get("response_cost"))
        self.costs_by_call_id[kwargs["litellm_call_id"]] = entry

    async def async_log_success_event(self, kwargs, response_obj, start_time, end_time):
        self.log_success_event(kwargs, response_obj, start_time, end_time)


@pytest.fixture
def enable_callback(tmp_path):
    """Return a function that registers a callback. The cache is enabled by default."""

    def enable_callback(transcript=None, **settings):
        settings = Settings(**{"dir": tmp_path, "cache_enabled": True, **settings})
        callback = PayOnceCallback(settings, transcript=transcript)
        litellm.callbacks = [callback]
        return callback

    litellm.suppress_debug_info = True
    yield enable_callback
    litellm.logging_callback_manager._reset_all_callbacks()
    litellm.in_memory_llm_clients_cache.flush_cache()
    litellm.cache = None


@pytest.fixture
def spend_logger():
    return SpendLogger()


@pytest.fixture
def key():
    """A unique API key, and therefore a unique tenant."""
    return f"sk-{secrets.token_hex(8)}"
