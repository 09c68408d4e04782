"""Run by an agent's wrapper on PATH, with the arguments of `check_upstream`.

A script can select another upstream than the run's, by an option, a variable or its directory.
The run's options would then send that upstream's key to the wrong host.
"""

import os
import sys
from pathlib import Path

from payonce.sidecar.run.agents import OTHER_UPSTREAM_STATUS, create_launchers
from payonce.sidecar.run.providers import HEADER_TOKEN_SEGMENT, TOKEN_VARIABLE
from payonce.utils.identifiers import hash_sha256


def check_upstream(expected_digest: str, refusal_log: str, command: list[str]) -> int:
    """Return the exit status. With an empty `refusal_log`, another upstream gets only a warning."""
    launchers = create_launchers(command, os.environ | {"PATH": os.devnull}, Path())
    upstream = launchers[0].upstream if launchers else ""
    if hash_sha256(upstream) == expected_digest:
        return 0
    # The options of a nested run name its listener.
    is_nested = {HEADER_TOKEN_SEGMENT, os.environ.get(TOKEN_VARIABLE)} & {*upstream.split("/")}
    # With no URL in its settings, Claude Code reads the run's ANTHROPIC_BASE_URL.
    if is_nested or (command[0] == "claude" and not upstream):
        return OTHER_UPSTREAM_STATUS
    outcome = "--budget and --replay refuse it"
    if refusal_log:
        with Path(refusal_log).open("a") as file:
            file.write(f"{command[0]}\n")
    else:
        outcome = "its calls are not capped or recorded"
    sys.stderr.write(
        f"payonce: this {command[0]} command selects another upstream, so {outcome}."
        " Select it in the agent's config instead.\n"
    )
    return 1 if refusal_log else OTHER_UPSTREAM_STATUS


if __name__ == "__main__":
    sys.exit(check_upstream(sys.argv[1], sys.argv[2], sys.argv[3:]))
