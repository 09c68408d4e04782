from contextlib import ExitStack, closing

import pytest

from tests.backends.support import open_ready_store
from tests.budget.support import BudgetWorker


@pytest.fixture(autouse=True)
def anyio_backend():
    return "asyncio"


@pytest.fixture
def start_worker(settings):
    """Return a factory. Each call starts another worker on the same store."""
    with ExitStack() as stack:

        def start_worker(*rules, **overrides):
            store = stack.enter_context(open_ready_store(settings))
            worker = BudgetWorker(store, settings.model_copy(update=overrides), rules)
            return stack.enter_context(closing(worker))

        yield start_worker
