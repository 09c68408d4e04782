"""`payonce probe`."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import click

from payonce.cli._common import print_json

if TYPE_CHECKING:
    from payonce.cli.probe.evaluation import ProbeStep
    from payonce.cli.probe.runner import ProbeTarget

HintOption = Literal["auto", "none", "cache_control", "prompt_cache_key"]

# Python and Click use exit codes 1 and 2.
_EXIT_CODES = {
    "confirmed": 0,
    "unsupported": 3,
    "below_threshold": 4,
    "unknown": 5,
    "could_not_probe": 6,
}
_DEFAULT_PREFIX_TOKENS = 6000
_ROW_FORMAT = "{:<9} {:<5} {:>6} {:>7} {:>7} {:>11} {:>10} {:>7}  {}"
_SUPPORTED_PATHS = (
    "/chat/completions, /responses, /v1/messages, /models/MODEL:generateContent "
    "or /model/MODEL/converse"
)


@click.command()
@click.argument("url")
@click.option("--model", metavar="NAME", help="The model, unless the URL names it.")
@click.option("--key-env", metavar="VARIABLE", help="The environment variable with the API key.")
@click.option("--key-header", metavar="NAME", help="The key's header, if not the format's default.")
@click.option(
    "--hint",
    type=click.Choice(["auto", "none", "cache_control", "prompt_cache_key"]),
    default="auto",
    help="The prompt-cache hint to send. The default suits the format and the model.",
)
@click.option(
    "--prefix-tokens",
    metavar="N",
    type=click.IntRange(1, 1_000_000),
    help=f"The rough size of the generated prefix.  [default: {_DEFAULT_PREFIX_TOKENS}]",
)
@click.option(
    "--prefix-file",
    type=click.Path(exists=True, dir_okay=False, path_type=Path),
    help="Your own system prompt, to use as the prefix.",
)
@click.option(
    "--min-tokens",
    metavar="N",
    type=click.IntRange(0),
    help="The shortest prefix that the model is documented to cache.",
)
@click.option(
    "--wait",
    metavar="SECONDS",
    type=click.FloatRange(0, 86400),
    default=3,
    show_default=True,
    help="The pause between the write and the read.",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.FloatRange(0, 86400, min_open=True),
    default=120,
    show_default=True,
    help="How long to wait for each response.",
)
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
def probe(
    url: str,
    model: str | None,
    key_env: str | None,
    key_header: str | None,
    hint: HintOption,
    prefix_tokens: int | None,
    prefix_file: Path | None,
    min_tokens: int | None,
    wait: float,
    timeout: float,
    as_json: bool,
) -> None:
    """Check that an endpoint caches a model's prompts.

    URL is the full endpoint, such as https://api.openai.com/v1/chat/completions. It gets three
    paid requests: an uncached baseline, a write, and a read of the same prefix.

    Exit status: 0 confirmed, 3 unsupported, 4 below the threshold, 5 unknown, 6 could not probe.
    """
    import httpx
    import msgspec

    from payonce.cli.probe.runner import ProbeRun

    target = _build_target(url, model, hint, _read_api_key(key_env), key_header)
    prefix = _load_prefix(prefix_file, prefix_tokens)
    with httpx.Client(timeout=timeout) as client:
        run = ProbeRun(client, target, prefix)
        outcome, reason = run.run_probe(wait=wait, min_tokens=min_tokens)

    endpoint = str(target.url.copy_with(userinfo=b"", query=None, fragment=None))
    if as_json:
        result = {
            "verdict": outcome,
            "reason": reason,
            "endpoint": endpoint,
            "endpoint_family": target.api_format.name,
            "model": target.model,
            "hint": target.hint,
            "steps": msgspec.to_builtins(run.steps),
        }
        print_json(result)
    else:
        click.echo(f"{target.model} at {endpoint}, hint: {target.hint or 'none'}\n")
        _print_steps(run.steps)
        click.echo(f"{outcome.replace('_', ' ').capitalize()}. {reason}")
    raise click.exceptions.Exit(_EXIT_CODES[outcome])


def _read_api_key(variable: str | None) -> str | None:
    if variable is None:
        return None
    # The messages omit `variable`, since the user may have passed the key itself.
    key = os.environ.get(variable, "").strip()
    if not key:
        raise click.UsageError("--key-env must be the name of an environment variable that is set")
    if not (key.isascii() and key.isprintable()):
        raise click.UsageError("the key in --key-env has characters that are invalid in a header")
    return key


def _build_target(
    address: str, model: str | None, hint: HintOption, key: str | None, key_header: str | None
) -> "ProbeTarget":
    import httpx

    from payonce.cli.probe.runner import BODY_BUILDERS, ProbeTarget
    from payonce.config.policy import PromptCachePolicy
    from payonce.formats import resolve_endpoint

    try:
        url = httpx.URL(address)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or (url.port or 0) > 65535:
        raise click.UsageError("URL must be a valid http:// or https:// address")
    endpoint = resolve_endpoint(url.path)
    if endpoint is None or endpoint.api_format.name not in BODY_BUILDERS or endpoint.streamed:
        raise click.UsageError(f"URL must end in {_SUPPORTED_PATHS}")
    if model and endpoint.model and model != endpoint.model:
        raise click.UsageError(f"--model is {model}, but the URL names {endpoint.model}")
    model = model or endpoint.model
    if not model:
        raise click.UsageError("--model is needed, since the URL names none")
    if key_header is not None and not (key and re.fullmatch(r"[A-Za-z0-9_-]+", key_header)):
        raise click.UsageError("--key-header takes a header's name, and needs --key-env")

    api_format = endpoint.api_format
    policy = None
    if hint != "none":
        hint_name = None if hint == "auto" else hint
        policy = PromptCachePolicy(mode="explicit", hint=hint_name, min_prefix_tokens=0)
    target = ProbeTarget(url, api_format, model, policy, key, key_header)
    if (hint == "prompt_cache_key" and api_format.default_hint != hint) or (
        hint == "cache_control" and target.hint is None
    ):
        raise click.UsageError(f"{api_format.name} does not support {hint}")
    return target


def _load_prefix(file: Path | None, tokens: int | None) -> str:
    from payonce.cli.probe.runner import generate_prefix

    if file is None:
        return generate_prefix(tokens or _DEFAULT_PREFIX_TOKENS)
    if tokens is not None:
        raise click.UsageError("give --prefix-file or --prefix-tokens, not both")
    try:
        return file.read_text(encoding="utf-8")
    except (OSError, UnicodeDecodeError) as error:
        raise click.UsageError(f"cannot read {file} as UTF-8 text: {error}") from None


def _print_steps(steps: list["ProbeStep"]) -> None:
    if not steps:
        return
    rows: list[tuple[object, ...]] = [
        ("request", "hint", "status", "input", "output", "cache write", "cache read", "ms", "")
    ]
    for step in steps:
        counters = (
            *(step.input_tokens, step.output_tokens),
            *(step.cache_write_tokens, step.cache_read_tokens),
        )
        rows.append(
            (
                *(step.name, "yes" if step.hint_sent else "no", step.status),
                *("-" if counter is None else counter for counter in counters),
                *(step.latency_ms, "replayed" if step.replayed else step.uncacheable_reason or ""),
            )
        )
    click.echo("\n".join(_ROW_FORMAT.format(*row).rstrip() for row in rows) + "\n")
