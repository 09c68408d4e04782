import uuid

import pytest

from tests.cli.reconcile.support import POLICY


@pytest.fixture(autouse=True)
def data_directory(redis, tmp_path, monkeypatch):
    (tmp_path / "policy.yaml").write_text(POLICY)
    monkeypatch.setenv("PAYONCE_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("PAYONCE_POLICY_FILE", str(tmp_path / "policy.yaml"))
    monkeypatch.setenv("PAYONCE_BUDGET_PERIOD", "month")
    if redis:
        monkeypatch.setenv("PAYONCE_REDIS_URL", redis.url)
        monkeypatch.setenv("PAYONCE_REDIS_PREFIX", uuid.uuid4().hex)
    return tmp_path / "home"
