"""Runs a guide: writes its files and executes its commands in order, in one shell."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.redis_server import HOST, find_free_ports
from tests.support import ROOT

GUIDES = ROOT / "docs" / "guides"
KEYS = {
    "OPENAI_API_KEY": "sk-openai-key-of-the-guides",
    "ANTHROPIC_API_KEY": "sk-anthropic-key-of-the-guides",
    "LITELLM_MASTER_KEY": "sk-master-key-of-the-guides",
}

_BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.M | re.S)
_PROVIDERS = re.compile(r"https://api\.(openai|anthropic)\.com")
_PORT = re.compile(r"\b(8080|8400)\b")
_SERVER = re.compile(r"^.* (\d+)(:80)? &$", re.M)
_END_OF_BLOCK = "--- end of block ---"
# No guide gets the real kubectl, which would reach the developer's own cluster.
_PRELUDE = f"""
set -euo pipefail
kubectl() {{ python "{Path(__file__).with_name("kubectl.py")}" "$@"; }}
llama-server() {{ python -m payonce.testing --port "${{@: -1}}"; }}
wait_for() {{
  until curl -s -o /dev/null http://{HOST}:$1/v1/models; do kill -0 $!; sleep 0.1; done
}}
"""


class GuideRunner:
    """Replaces provider URLs with the mock provider's, and ports 8080 and 8400 with free ports.

    A `text` block is what the commands before it print, where `…` matches any text. A `yaml`
    or `python` block is the file that its first line names, and a `csv` block is `bill.csv`.
    """

    def __init__(self, name, directory, provider):
        self.ports = dict(zip(("8080", "8400"), find_free_ports(2), strict=True))
        self._directory = directory
        text = (GUIDES / f"{name}.md").read_text()
        text = _PORT.sub(lambda port: str(self.ports[port[0]]), text)
        self._text = _PROVIDERS.sub(provider.url, text)

    def run_commands(self, replacements=None):
        """Returns all that the commands printed. `replacements` are made in the guide's text."""
        text = self._text
        for old, new in (replacements or {}).items():
            assert old in text, old
            text = text.replace(old, new)
        commands = []
        expected = {}
        for language, block in _BLOCK.findall(text):
            if language == "sh":
                # The guides have no explicit wait for a background server to start.
                commands.append(_SERVER.sub(r"\g<0>\nwait_for \1", block))
            elif language == "text":
                expected[len(commands) - 1] = block
            else:
                (self._directory / _get_file_name(language, block)).write_text(block)
        script = f"\necho '{_END_OF_BLOCK}'\n".join(commands)
        hosts = re.findall(r"\w+://(?:[^/@\s]*@)?([\w.-]+)", script)
        assert set(hosts) <= {HOST}, "a guide's test must stay on loopback"

        output = self._run(_PRELUDE + script)
        printed = output.split(_END_OF_BLOCK)
        for index, block in expected.items():
            assert _compile_output_pattern(block).fullmatch(_normalize_output(printed[index])), (
                printed[index]
            )
        return output

    def _run(self, script):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        env = {**os.environ, "PATH": path, "NO_PROXY": HOST, "no_proxy": HOST, **KEYS}
        # Files, since a server in the background would keep a pipe open.
        output = self._directory / "stdout.log"
        errors = self._directory / "stderr.log"
        with output.open("w") as stdout, errors.open("w") as stderr:
            shell = subprocess.Popen(
                ["bash", "-c", script],
                cwd=self._directory,
                env=env,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
            )
        try:
            assert shell.wait(240) == 0, output.read_text() + errors.read_text()
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
        return output.read_text()


def _get_file_name(language, block):
    if language == "csv":
        return "bill.csv"
    return re.match(r"# (\S+)\n", block)[1]


def _normalize_output(text):
    """Collapse whitespace, and round each `ttl` to the nearest hour."""
    text = re.sub(r"ttl=(\d+)", lambda ttl: f"ttl={round(int(ttl[1]) / 3600)}h", text)
    return "\n".join(" ".join(line.split()) for line in text.strip().splitlines())


def _compile_output_pattern(block):
    parts = (re.escape(part.strip()) for part in _normalize_output(block).split("…"))
    return re.compile(".*".join(parts), re.S)
