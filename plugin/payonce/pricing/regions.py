"""The pricing region in a provider's URL."""

import re

from payonce.utils.lru import memoize

_REGION = re.compile(
    r"//(eu|us|gov)\.api\.openai\.com"
    r"|/locations/([a-z0-9-]{2,40})/"
    r"|//([a-z0-9-]{2,40})-aiplatform\.googleapis\.com"
    r"|//bedrock-[a-z-]{1,20}\.([a-z0-9-]{2,40})\.(?:amazonaws\.com|api\.aws)"
)


@memoize(256)
def parse_region(url: str) -> str | None:
    """`url` may be only a path."""
    match = _REGION.search(url[:2048].lower())
    if match is None:
        return None
    return match[match.lastindex or 0]
