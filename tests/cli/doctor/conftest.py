import os
from unittest import mock

import pytest


@pytest.fixture(autouse=True)
def data_directory(tmp_path, monkeypatch):
    """The service's PAYONCE_DIR, in an empty working directory."""
    monkeypatch.chdir(tmp_path)
    # A LiteLLM config may add to the environment.
    with mock.patch.dict(os.environ, PAYONCE_DIR=str(tmp_path / "home")):
        os.environ.pop("CONFIG_FILE_PATH", None)
        os.environ.pop("LITELLM_RUST_FIRST", None)
        yield tmp_path / "home"
