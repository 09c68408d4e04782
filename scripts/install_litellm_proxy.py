"""Install the dependencies of the installed LiteLLM's Python proxy, without changing LiteLLM.

`litellm[proxy]` also pins LiteLLM's own companion packages, which the Python proxy runs without.
Where an index lacks one of them, pip would fall back to an older LiteLLM.
"""

import re
import subprocess
import sys
from importlib.metadata import requires

from packaging.requirements import Requirement


def iter_proxy_requirements():
    for requirement in map(Requirement, requires("litellm")):
        marker = requirement.marker
        if marker and marker.evaluate({"extra": "proxy"}) and not marker.evaluate({"extra": ""}):
            requirement.marker = None
            if not requirement.name.startswith("litellm"):
                yield requirement


def install_requirements(requirements):
    """If the index lacks a pinned version, install the latest version that it has."""
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-compile"]
    command += map(str, requirements)
    result = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    if result.returncode == 0:
        return
    match = re.search(r"No matching distribution found for (\S+)", result.stderr)
    unavailable = match and Requirement(match[1])
    if not (unavailable and unavailable.specifier and unavailable in requirements):
        sys.exit(result.stderr)
    print(f"The index lacks {unavailable}, so its latest {unavailable.name} is used.")
    install_requirements(
        [Requirement(each.name) if each == unavailable else each for each in requirements]
    )


if __name__ == "__main__":
    install_requirements(list(iter_proxy_requirements()))
