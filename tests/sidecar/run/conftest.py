import pytest

from tests.sidecar.run.support import build_environment


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    """The default `PAYONCE_DIR`, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    return tmp_path / ".payonce"


@pytest.fixture
def environment(provider, tmp_path):
    return build_environment(provider.url, HOME=tmp_path / "home")
