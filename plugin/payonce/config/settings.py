"""Settings, from `PAYONCE_` environment variables or as a typed object."""

__lazy_modules__ = ["payonce.formats"]

import os
import re
from pathlib import Path
from posixpath import normpath
from typing import Annotated, Any, Literal
from zoneinfo import ZoneInfo

from pydantic import (
    BaseModel,
    ByteSize,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)

from payonce.formats import API_FORMATS
from payonce.utils.errors import ConfigError, format_validation_message, suggest_name
from payonce.utils.units import CaseInsensitive, Seconds, Usd

PREFIX = "PAYONCE_"
MAX_TTL = 7 * 86400
AUTH_MODES = ("user", "subrequest", "trusted")
AUTH_REQUIRED_MESSAGE = (
    "With the cache enabled, the middleware must authorize each cache hit. Pass authorize=, "
    f"or set PAYONCE_AUTH to one of: package.module:function, {', '.join(AUTH_MODES)}."
)

# Kubernetes and Docker links set these for a service whose name starts with "payonce".
_SERVICE_LINK = re.compile(r".*_(SERVICE_(HOST|PORT\w*)|PORT(_\d+_(TCP|UDP)\w*)?)")
_REDIS_SCHEMES = ("redis://", "rediss://", "unix://", "redis+sentinel://", "rediss+sentinel://")


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, validate_default=True)

    mode: Annotated[Literal["enforce", "observe"], CaseInsensitive] = "enforce"
    dir: Path = Path(".payonce")
    secret: SecretStr | None = None
    redis_url: SecretStr | None = None
    redis_prefix: str = Field("payonce", pattern=r"^[\w.:-]+$")
    policy_file: Path | None = None
    price_table: Path | None = None
    routes: dict[str, str] = {}
    host_attempts: bool = False
    stream_usage: bool = True
    on_disconnect: Annotated[Literal["detach", "cancel"], CaseInsensitive] = "detach"
    max_request_bytes: ByteSize = Field(ByteSize(128 << 20), gt=0)

    auth: str | None = None
    auth_route: str = Field("/v1/models", pattern=r"^/")
    auth_header: Annotated[str | None, CaseInsensitive] = None
    auth_lease: Seconds = Field(0, le=60)
    litellm_tenant: Annotated[Literal["key", "user", "team"], CaseInsensitive] = "key"

    cache_enabled: bool = False
    cache_ttl: Seconds = Field(3600, ge=1, le=MAX_TTL)
    cache_max_size: int = Field(10_000, ge=1)
    cache_max_bytes: ByteSize = Field(ByteSize(1 << 30), gt=0)
    cache_max_entry_bytes: ByteSize = Field(ByteSize(8 << 20), gt=0)
    cache_only_deterministic: bool = True
    cache_skip_streaming: bool = True
    cache_omitted_temperature_is_zero: bool = False
    cache_tool_calls: bool = False
    cache_trim_text: bool = False
    cache_key_headers: tuple[str, ...] = ()
    cache_join_wait: Seconds = 120
    cache_baseline_share: float = Field(0, ge=0, le=1)

    budget_per_request: Usd | None = None
    budget_per_tenant: Usd | None = None
    budget_total: Usd | None = None
    budget_period: Annotated[Literal["day", "week", "month"], CaseInsensitive] = "day"
    budget_wait: Seconds = Field(10, le=600)
    budget_on_store_error: Annotated[Literal["reject", "allow"], CaseInsensitive] = "reject"
    budget_source: Annotated[Literal["litellm"] | None, CaseInsensitive] = None
    alert_url: SecretStr | None = None
    budget_release_statuses: frozenset[int] | None = None

    # `files`, `stdout` or a PostgreSQL URL, which may contain a password.
    ledger: str = Field("files", repr=False)
    ledger_retention: Seconds | None = Field(None, ge=86400)
    # An IANA name, for reports only. Budgets and stored times are always in UTC.
    timezone: str = "UTC"

    admin_token: SecretStr | None = None
    admin_read_token: SecretStr | None = None

    def __init__(self, **values: Any) -> None:
        try:
            super().__init__(**_read_environment() | values)
        except ValidationError as error:
            messages = (
                f"{PREFIX}{str(detail['loc'][0]).upper()}: "
                + format_validation_message(detail["msg"])
                for detail in error.errors()
            )
            # Pydantic's own message quotes the value, which may be a password.
            raise ConfigError("; ".join(messages)) from None

    @model_validator(mode="before")
    @classmethod
    def _trim_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Strip the spaces, CRs and quotes that env files leave. A blank value counts as unset."""
        for name, value in values.items():
            if isinstance(value, str):
                value = value.strip()
                quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
                values[name] = value[1:-1] if quoted else value
        return {name: value for name, value in values.items() if value != ""}

    @field_validator("dir", "policy_file", "price_table")
    @classmethod
    def _make_path_absolute(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().absolute()

    @field_validator("redis_url")
    @classmethod
    def _validate_redis_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().startswith(_REDIS_SCHEMES):
            raise ValueError(f"must start with one of {', '.join(_REDIS_SCHEMES)}")
        return url

    @field_validator("ledger")
    @classmethod
    def _normalize_ledger(cls, location: str) -> str:
        if location.lower() in ("files", "stdout"):
            return location.lower()
        scheme, _, rest = location.partition("://")
        if scheme.lower() not in ("postgresql", "postgres"):
            raise ValueError("expected files, stdout or a URL that starts with postgresql://")
        return f"postgresql://{rest}"

    @field_validator("timezone")
    @classmethod
    def _validate_timezone(cls, name: str) -> str:
        if name.upper() == "UTC":
            return "UTC"
        try:
            return ZoneInfo(name).key
        except (KeyError, ValueError, OSError):
            raise ValueError(f"{name!r} is not an IANA time zone, such as Europe/Paris") from None

    @field_validator("secret")
    @classmethod
    def _validate_secret(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret and len(secret.get_secret_value()) < 32:
            raise ValueError("needs at least 32 characters; make one with `openssl rand -hex 32`")
        return secret

    @field_validator("alert_url")
    @classmethod
    def _validate_alert_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not url.get_secret_value().lower().startswith(("http://", "https://")):
            raise ValueError("must start with http:// or https://")
        return url

    @field_validator("auth")
    @classmethod
    def _normalize_auth_mode(cls, mode: str | None) -> str | None:
        if mode is None or re.fullmatch(r"[\w.]+:[\w.]+", mode):
            return mode
        if mode.lower() not in AUTH_MODES:
            raise ValueError(f"expected package.module:function, {', '.join(AUTH_MODES)}")
        return mode.lower()

    @field_validator("cache_key_headers", mode="before")
    @classmethod
    def _parse_header_names(cls, names: Any) -> list[str]:
        return [name.lower() for name in (_split_items(names) if isinstance(names, str) else names)]

    @field_validator("routes", mode="before")
    @classmethod
    def _parse_routes(cls, routes: Any) -> dict[str, str]:
        if isinstance(routes, str):
            routes = dict(item.partition("=")[::2] for item in _split_items(routes))
        routes = {path.strip(): family.strip().lower() for path, family in routes.items()}
        for path, family in routes.items():
            if not path.startswith("/") or family not in (*API_FORMATS, "none"):
                raise ValueError(
                    f"expected /path=family for {path!r}, "
                    f"with one of {', '.join(API_FORMATS)}, none"
                )
        # A parameter as web frameworks write it, such as {id}, is a wildcard.
        return {re.sub(r"\{.*?\}", "*", normpath(path)): family for path, family in routes.items()}

    @field_validator("budget_release_statuses", mode="before")
    @classmethod
    def _parse_statuses(cls, statuses: Any) -> Any:
        if not isinstance(statuses, str):
            return statuses
        ranges = [
            re.fullmatch(r"([45]\d\d)(?: *- *([45]\d\d))?", item) for item in _split_items(statuses)
        ]
        if not all(match and match[1] <= (match[2] or match[1]) for match in ranges):
            raise ValueError("expected error statuses and ranges, such as 400-407,429,503")
        return {
            s
            for match in ranges
            if match
            for s in range(int(match[1]), int(match[2] or match[1]) + 1)
        }

    @property
    def is_store_chosen(self) -> bool:
        """Whether the cache location is set explicitly, which lets programs share entries."""
        return self.redis_url is not None or "dir" in self.model_fields_set

    def __hash__(self) -> int:
        return hash(self.dir)


def _split_items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def _read_environment() -> dict[str, str]:
    """Return the `PAYONCE_` variables by field name. Raises ConfigError for an unknown name."""
    known = {PREFIX + name.upper(): name for name in Settings.model_fields}
    values = {}
    for name, value in os.environ.items():
        upper = name.upper()
        if upper in known:
            values[known[upper]] = value
        elif upper.startswith(PREFIX) and not _SERVICE_LINK.fullmatch(upper):
            raise ConfigError(f"{name} is not a payonce setting{suggest_name(upper, list(known))}")
    return values
