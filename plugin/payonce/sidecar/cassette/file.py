"""The cassette's JSON Lines format. Every function here blocks, so none may run on a loop."""

import codecs
import fcntl
import os
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from datetime import date
from io import FileIO
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from payonce.utils.errors import ConfigError
from payonce.utils.files import get_inode

FORMAT_VERSION = 1

KeyType = Literal["api_key", "auth_token", "oauth"]
_HeaderValue = Annotated[str, Meta(pattern=r"\A[ -~]*\Z")]


class RecordedRequest(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    provider: str
    method: str
    path: str
    query: list[tuple[str, str]] = []
    headers: dict[str, str] = {}
    # A JSON object, or the short text fields of a form.
    body: dict[str, Any] | None = None
    # The digest of a body that is not a JSON object.
    sha256: str = ""
    # The name of the agent that sent the request, if its profile changes the matching.
    client: str = ""
    # A digest of the masks that `body` has had, so that loading does not apply them again.
    masks: str = ""
    # The placeholders of the replaced directories that have one segment, such as /root. A prompt
    # may name one by coincidence, and then has it on other machines too.
    top_directories: dict[str, str] = {}
    # The working directory was the home directory, so its placeholder stands for either.
    is_in_home: bool = False


class RecordedResponse(Struct, omit_defaults=True, forbid_unknown_fields=True, gc=False):
    """At most one of `body`, `chunks` and `binary` is set."""

    status: Annotated[int, Meta(ge=200, le=599)]
    content_type: _HeaderValue = ""
    # JSON. It is not decoded, so numbers keep their digits.
    body: Raw = Raw()
    # The events of a stream, or any other text.
    chunks: list[str] = []
    binary: bytes = b""
    # Those of a resumable upload to Gemini.
    headers: dict[Literal["x-goog-upload-url", "x-goog-upload-status"], _HeaderValue] = {}


class Recording(Struct, omit_defaults=True, gc=False):
    version: int
    request: RecordedRequest
    response: RecordedResponse
    # Orders identical requests by arrival. Lines are in order of completion.
    sample: int = 0
    # The dates in the request that were current when it was recorded.
    dates: tuple[date, ...] = ()
    # Anthropic's clients send other requests with each type of key.
    key_type: KeyType = "api_key"
    cost_usd: Annotated[str, Meta(pattern=r"\A\d{1,12}(\.\d+)?\Z")] | None = None


class _Version(Struct):
    version: int


_decode_recording = msgspec.json.Decoder(Recording).decode


class CassetteFile:
    """Several processes may share the file: each access holds its `flock`."""

    def __init__(self, path: Path) -> None:
        self.name = str(path)
        # `remove_lines` replaces the file, which must not replace a symbolic link to it.
        self._path = Path(os.path.realpath(path))

    def read_lines(self, *, is_writable: bool) -> list[bytes]:
        """If `is_writable`, create a missing file and check that it can be appended to."""
        try:
            if self._path.exists() and not self._path.is_file():
                raise ConfigError(f"--cassette: {self.name} is not a regular file")
            if is_writable:
                self._path.parent.mkdir(parents=True, exist_ok=True)
            with self._open_locked("a+b" if is_writable else "rb") as file:
                return _read_lines(file)
        except OSError as error:
            raise ConfigError(f"--cassette: cannot open {self.name}: {error.strerror}") from None

    def decode_line(self, line: bytes) -> Recording:
        """Raises ValueError or RecursionError."""
        if line.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or b"\0" in line[:2]:
            raise ValueError("expected UTF-8, not UTF-16")
        if not line.isascii():
            # The decoder does not check the encoding of a `Raw` field.
            line.decode()
        try:
            recording = _decode_recording(line)
        except msgspec.ValidationError:
            _check_version(msgspec.json.decode(line, type=_Version).version)
            raise
        _check_version(recording.version)
        return recording

    def append_recording(self, recording: Recording) -> None:
        data = msgspec.json.encode(recording) + b"\n"
        with self._open_locked("a+b") as file:
            size = file.seek(0, os.SEEK_END)
            if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
                data = b"\n" + data
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                # A full disk would otherwise leave a partial line.
                file.truncate(size)
                raise

    def remove_lines(self, lines: Iterable[bytes]) -> None:
        """Remove one copy of each of `lines`, and keep what another process has appended."""
        counts = Counter(lines)
        temporary_path = self._path.with_name(f".{self._path.name}.new")
        with self._open_locked("a+b") as file:
            kept_lines = []
            for line in reversed(_read_lines(file)):
                counts[line] -= 1
                if line and counts[line] < 0:
                    kept_lines.append(line + b"\n")
            try:
                with temporary_path.open("wb") as output:
                    shutil.copymode(self._path, temporary_path)
                    output.writelines(reversed(kept_lines))
                    output.flush()
                    os.fsync(output.fileno())
                temporary_path.replace(self._path)
            except OSError:
                temporary_path.unlink(missing_ok=True)
                raise

    @contextmanager
    def _open_locked(self, mode: Literal["rb", "a+b"]) -> Iterator[FileIO]:
        while True:
            with FileIO(self._path, mode) as file:
                fcntl.flock(file, fcntl.LOCK_SH if mode == "rb" else fcntl.LOCK_EX)
                # The previous holder of the lock may have replaced the file.
                if os.fstat(file.fileno()).st_ino == get_inode(self._path):
                    yield file
                    return


def _read_lines(file: FileIO) -> list[bytes]:
    """Blank lines are kept, so that an index gives the line number."""
    file.seek(0)
    return [line.removeprefix(codecs.BOM_UTF8).strip() for line in file.readall().splitlines()]


def _check_version(version: int) -> None:
    if version != FORMAT_VERSION:
        raise ValueError(f"its version is {version}, and this payonce reads {FORMAT_VERSION}")
