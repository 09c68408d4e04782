"""A PAYONCE_DIR that cannot be written. Even root cannot make a directory under a file."""

import os

import pytest

from payonce.config import directory
from payonce.config.directory import resolve_data_directory
from payonce.config.settings import Settings
from payonce.runtime.provider import RuntimeProvider
from payonce.utils.errors import ConfigError

STATELESS_SETTINGS = {
    "redis_url": "redis://redis",
    "ledger": "postgresql://db/payonce",
    "secret": "ab" * 32,
}


@pytest.fixture
def unwritable_directory(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(directory, "_TEMPORARY_ROOTS", ())
    return tmp_path / "file" / "payonce"


def test_an_unwritable_required_directory_stops_start_up(unwritable_directory):
    with pytest.raises(ConfigError, match=f"PAYONCE_DIR: cannot write to {unwritable_directory}"):
        RuntimeProvider(Settings(dir=unwritable_directory)).start()


@pytest.mark.parametrize("missing", STATELESS_SETTINGS)
def test_the_error_names_the_missing_setting(unwritable_directory, missing):
    others = {name: value for name, value in STATELESS_SETTINGS.items() if name != missing}
    with pytest.raises(ConfigError, match=f"by setting PAYONCE_{missing.upper()}"):
        resolve_data_directory(Settings(dir=unwritable_directory, **others))


def test_stateless_workers_share_a_private_temporary_directory(unwritable_directory, tmp_path):
    temporary_directory = resolve_data_directory(
        Settings(dir=unwritable_directory, **STATELESS_SETTINGS)
    ).dir
    assert (
        temporary_directory.parent == tmp_path / "tmp"
        and temporary_directory.stat().st_mode & 0o777 == 0o700
    )
    assert (
        resolve_data_directory(Settings(dir=unwritable_directory, **STATELESS_SETTINGS)).dir
        == temporary_directory
    )
    assert (
        resolve_data_directory(
            Settings(dir=unwritable_directory, redis_prefix="b", **STATELESS_SETTINGS)
        ).dir
        != temporary_directory
    )
    assert resolve_data_directory(Settings(dir=tmp_path, **STATELESS_SETTINGS)).dir == tmp_path


def test_a_symlink_at_the_temporary_path_is_not_followed(unwritable_directory, tmp_path):
    temporary_directory = resolve_data_directory(
        Settings(dir=unwritable_directory, **STATELESS_SETTINGS)
    ).dir
    temporary_directory.rmdir()
    os.symlink(tmp_path, temporary_directory)
    with pytest.raises(ConfigError, match="nor to a temporary directory"):
        resolve_data_directory(Settings(dir=unwritable_directory, **STATELESS_SETTINGS))
