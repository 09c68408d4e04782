"""Small files that several workers share."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

T = TypeVar("T")


def create_private_directory(directory: Path) -> None:
    """Create `directory` and its missing parents with mode 0700."""
    if not directory.is_dir():
        create_private_directory(directory.parent)
        directory.mkdir(mode=0o700, exist_ok=True)


def open_private_file(path: Path, flags: int = os.O_RDWR) -> int:
    create_private_directory(path.parent)
    return os.open(path, flags | os.O_CREAT, 0o600)


def get_inode(path: Path) -> int | None:
    try:
        return path.stat().st_ino
    except FileNotFoundError:
        return None


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def lock_file(path: Path) -> Iterator[None]:
    """Blocks until the lock is acquired, so it must not run on an event loop."""
    descriptor = open_private_file(path)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        # `os.close` alone would not unlock a descriptor that a forked child has inherited.
        fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


class SharedJsonFile(Generic[T]):
    """A JSON value that is replaced atomically, so that `read` needs no lock."""

    def __init__(self, path: Path, value_type: type[T], default_factory: Callable[[], T]) -> None:
        self._path = path
        self._decode = msgspec.json.Decoder(value_type).decode
        self._default_factory = default_factory

    def read(self) -> T:
        try:
            return self._decode(self._path.read_bytes())
        except (FileNotFoundError, msgspec.DecodeError):
            return self._default_factory()

    def update(self, transform: Callable[[T], T]) -> T:
        with lock_file(self._path.with_suffix(".lock")):
            value = transform(self.read())
            temporary_path = self._path.with_suffix(".new")
            temporary_path.write_bytes(msgspec.json.encode(value))
            temporary_path.replace(self._path)
        return value
