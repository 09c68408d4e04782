"""The headers that may cross a proxy. Their names are in lower case."""

from payonce.cache.entry import Headers
from payonce.sidecar.address import UpstreamAddress

_HOP_BY_HOP_HEADERS = frozenset(
    {
        *(b"connection", b"keep-alive", b"proxy-connection", b"te", b"trailer", b"upgrade"),
        *(b"transfer-encoding", b"proxy-authenticate", b"proxy-authorization"),
    }
)
# The client sets `Host` and frames the body, and the ASGI server has already handled `Expect`.
_DROPPED_REQUEST_HEADERS = _HOP_BY_HOP_HEADERS | {b"host", b"content-length", b"expect"}
# The ASGI server adds its own `Date` to every response.
_DROPPED_RESPONSE_HEADERS = _HOP_BY_HOP_HEADERS | {b"date"}
_LOCATION_HEADERS = (b"location", b"content-location")


def build_request_headers(headers: Headers) -> Headers:
    return [*_filter_headers(headers, _DROPPED_REQUEST_HEADERS), (b"via", b"1.1 payonce")]


def build_response_headers(headers: Headers, address: UpstreamAddress) -> Headers:
    return [
        (name, address.rewrite_location(value.decode("latin-1")).encode("latin-1"))
        if name in _LOCATION_HEADERS
        else (name, value)
        for name, value in _filter_headers(headers, _DROPPED_RESPONSE_HEADERS)
    ]


def _filter_headers(headers: Headers, dropped: frozenset[bytes]) -> Headers:
    """Also drops the headers that `Connection` names."""
    for name, value in headers:
        if name == b"connection":
            dropped = dropped.union(value.lower().replace(b",", b" ").split())
    return [header for header in headers if header[0] not in dropped]
