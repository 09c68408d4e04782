"""Stores Responses and Interactions results, for retrieval by id."""

import re
from collections import OrderedDict
from dataclasses import dataclass

from .calls import Json

_RESPONSE_PATH = re.compile(
    r"/(?:responses|interactions)/(?P<id>(?:resp|v1)_\d+)(?P<cancel>/cancel)?$"
)
_MAX_STORED = 10_000


@dataclass(slots=True)
class _MockJob:
    result: Json
    remaining_polls: int

    def poll(self) -> Json:
        if self.remaining_polls:
            self.remaining_polls -= 1
            return build_incomplete_response(self.result, "in_progress")
        return self.result

    def cancel(self) -> Json:
        if self.remaining_polls:
            self.remaining_polls = 0
            self.result = build_incomplete_response(self.result, "cancelled")
        return self.result


class MockResponseStore:
    def __init__(self) -> None:
        self._jobs: OrderedDict[str, _MockJob] = OrderedDict()

    def store_response(self, result: Json, polls: int) -> None:
        self._jobs[result["id"]] = _MockJob(result, polls)
        if len(self._jobs) > _MAX_STORED:
            self._jobs.popitem(last=False)

    def handle_request(self, method: str, path: str) -> Json | None:
        """Return None if `path` does not identify a stored response."""
        match = _RESPONSE_PATH.search(path)
        if not match or match["id"] not in self._jobs:
            return None
        if method == "DELETE":
            del self._jobs[match["id"]]
            return {"id": match["id"], "object": "response", "deleted": True}
        if match["cancel"]:
            return self._jobs[match["id"]].cancel()
        return self._jobs[match["id"]].poll()


def build_incomplete_response(result: Json, status: str) -> Json:
    emptied: Json = {name: [] for name in ("output", "steps") if name in result}
    return result | emptied | {"status": status, "usage": None}
