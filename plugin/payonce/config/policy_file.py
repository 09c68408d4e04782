"""Reading the policy file, at start-up and whenever it changes."""

from collections.abc import Callable
from pathlib import Path

from pydantic import ValidationError

from payonce.config.policy import Policy
from payonce.config.section import format_validation_error
from payonce.utils.errors import ConfigError
from payonce.utils.log import log

_MAX_BYTES = 16 << 20
# White space and byte order marks, in UTF-8 and UTF-16.
_BLANK_BYTES = b" \t\r\n\x00\xef\xbb\xbf\xfe\xff"


def load_policy(path: Path | None) -> Policy:
    if path is None:
        return Policy()
    # Imported lazily, since most processes have no policy file.
    import yaml

    from payonce.config.policy_loader import PolicyLoader

    try:
        if path.stat().st_size > _MAX_BYTES:
            raise ConfigError(f"PAYONCE_POLICY_FILE {path}: larger than {_MAX_BYTES >> 20} MB")
        # A failed `command > file` leaves a blank file, which would lift every limit.
        if not path.read_bytes().strip(_BLANK_BYTES):
            raise ConfigError(f"PAYONCE_POLICY_FILE {path}: empty; write {{}} for no policy")
        with path.open("rb") as file:
            return Policy.model_validate(yaml.load(file, PolicyLoader) or {})
    except ValidationError as error:
        cause = format_validation_error(error)
    except (OSError, yaml.YAMLError, RecursionError) as error:
        cause = str(error)
    raise ConfigError(f"PAYONCE_POLICY_FILE {path}: {cause}")


class PolicyFileWatcher:
    """Reloads `current` when the file changes. An invalid file leaves it unchanged."""

    def __init__(
        self, path: Path | None, loaded: Policy, on_error: Callable[[str, object], None]
    ) -> None:
        self.current = loaded
        self._path = path
        self._on_error = on_error
        # None at first: the file may have changed between `loaded` and this worker's start.
        self._loaded_version: tuple[int, ...] | None = None
        self._polled_version: tuple[int, ...] | None = None

    def reload_if_changed(self) -> bool:
        """Return whether `current` has changed."""
        if self._path is None:
            return False
        version = _get_file_version(self._path)
        # Require the same version in two polls: a partly written file may be valid YAML.
        is_stable = version == self._polled_version
        self._polled_version = version
        if version == self._loaded_version or not is_stable:
            return False
        self._loaded_version = version
        try:
            policy = load_policy(self._path)
        except ConfigError as error:
            self._on_error("policy_invalid", f"{error}; the earlier policy stays in force")
            return False
        if policy == self.current or _get_file_version(self._path) != version:
            return False
        self.current = policy
        log.warning("payonce has read the changed policy file %s", self._path)
        return True


def _get_file_version(path: Path) -> tuple[int, ...]:
    """Follows links, since Kubernetes updates a ConfigMap by swapping one."""
    try:
        stat = path.stat()
    except OSError:
        return ()
    return (stat.st_size, stat.st_ino, stat.st_mtime_ns, stat.st_ctime_ns)
