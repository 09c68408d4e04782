"""The immutable input of a request."""

from msgspec import Struct

from payonce.cache.controls import CacheControls
from payonce.cache.entry import Headers
from payonce.pipeline.parsing import ParsedRequestBody
from payonce.tenants.callers import ResolvedCaller


class RequestInfo(Struct, frozen=True, gc=False):
    parsed_body: ParsedRequestBody
    caller: ResolvedCaller
    controls: CacheControls
    # The headers that are part of the cache key, as selected by `HeaderClassifier`.
    keyed_headers: Headers = []
    # The other inputs of the cache key, such as the path and the query string.
    request_target: object = None
    # All request headers, for matching a response's `Vary`.
    headers: Headers = []
    host_request_id: str | None = None
