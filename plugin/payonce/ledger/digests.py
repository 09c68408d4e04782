"""The digest secret, and the keyed digests that replace names and prompts in the ledger."""

import os
import secrets
from hashlib import blake2s
from pathlib import Path

from payonce.config.directory import CHECK_FILE, SECRET_FILE
from payonce.utils.files import open_private_file
from payonce.utils.identifiers import hash_sha256

_SECRET_BYTES = 32


class KeyedDigests:
    def __init__(self, secret: bytes) -> None:
        self.secret = secret
        self._tenant = blake2s(key=secret, person=b"tenant", digest_size=16)
        self._request = blake2s(key=secret, person=b"request", digest_size=16)

    def hash_tenant(self, name: str) -> str:
        digest = self._tenant.copy()
        digest.update(name.encode(errors="surrogatepass"))
        return digest.hexdigest()

    def hash_name(self, level: str, name: str) -> str:
        """Hash `name` at an identity level or `tag`. Equal names at different levels differ."""
        if level == "tenant":
            return self.hash_tenant(name)
        digest = blake2s(key=self.secret, person=b"=" + level[:7].encode(), digest_size=16)
        digest.update(name.encode(errors="surrogatepass"))
        return digest.hexdigest()

    def get_tenant_digests(self, name: str) -> tuple[str, str]:
        """Return the digests of `name` and of its SHA-256, which identifies an API-key tenant."""
        hashed = hash_sha256(name)
        return self.hash_tenant(name), self.hash_tenant(hashed)

    def compute_fingerprint(self, content: bytes) -> str:
        digest = self._request.copy()
        digest.update(content)
        return digest.hexdigest()


def load_secret(directory: Path, current_secret: bytes | None = None) -> bytes:
    """Read or create the secret file.

    Concurrent workers all get the first secret that is linked.
    """
    path = directory / SECRET_FILE
    if not path.exists():
        temporary_path = _write_temporary_file(
            directory, current_secret or secrets.token_bytes(_SECRET_BYTES)
        )
        try:
            os.link(temporary_path, path)
        except FileExistsError:
            pass
        finally:
            temporary_path.unlink()
    return _read_secret(path)


def replace_secret(directory: Path, old: bytes, new: bytes) -> None:
    """Write `new`, and archive `old` so that earlier records can still be filtered by name."""
    _write_temporary_file(directory, old).replace(
        directory / f"{SECRET_FILE}.{KeyedDigests(old).hash_tenant('')[:8]}"
    )
    _write_temporary_file(directory, new).replace(directory / SECRET_FILE)


def read_known_secrets(directory: Path) -> list[bytes]:
    """Return the current and archived secrets in `directory`."""
    return [_read_secret(path) for path in sorted(directory.glob(f"{SECRET_FILE}*"))]


def write_secret_checksum(directory: Path, secret: bytes) -> None:
    if not (directory / CHECK_FILE).exists():
        _write_temporary_file(directory, compute_secret_checksum(secret)).replace(
            directory / CHECK_FILE
        )


def matches_secret_checksum(directory: Path, secret: bytes) -> bool:
    try:
        return (directory / CHECK_FILE).read_bytes().strip() == compute_secret_checksum(
            secret
        ).hex().encode()
    except FileNotFoundError:
        return True


def compute_secret_checksum(secret: bytes) -> bytes:
    return blake2s(key=secret, person=b"check").digest()


def _write_temporary_file(directory: Path, secret: bytes) -> Path:
    path = directory / f".{SECRET_FILE}-{secrets.token_hex(8)}"
    try:
        with open(open_private_file(path, os.O_WRONLY), "w") as file:
            file.write(secret.hex() + "\n")
            file.flush()
            os.fsync(file.fileno())
    except OSError:
        path.unlink(missing_ok=True)
        raise
    return path


def _read_secret(path: Path) -> bytes:
    try:
        secret = bytes.fromhex(path.read_text())
    except ValueError:
        secret = b""
    if len(secret) != _SECRET_BYTES:
        raise ValueError(
            f"{path} must contain {_SECRET_BYTES * 2} hex digits; restore it from backup"
        )
    return secret
