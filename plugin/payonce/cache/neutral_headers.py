"""Request headers and cookies that do not affect a response, and are excluded from the key.

List a name only if it identifies neither the caller nor the route. An omission lowers the hit rate,
but a wrong entry can serve the wrong response. `*` matches any suffix.
"""

import re

from payonce.formats.clients import PER_RUN_HEADERS

_TRANSPORT = """
    accept-encoding connection date dnt early-data expect http2-settings keep-alive pragma priority
    proxy-connection sec-ch-* sec-fetch-* sec-gpc te trailer transfer-encoding upgrade
    upgrade-insecure-requests via
"""
_TRACING = """
    apim-request-id b3 baggage client-request-id correlation-context correlation-id eagleeye-*
    elastic-apm-traceparent function-execution-id grpc-trace-bin helicone-request-id langsmith-trace
    newrelic ot-tracer-* request-context request-id sentry-trace sw8 sw8-* traceparent tracestate
    uber-trace-id x-amzn-lambda-context x-amzn-requestid x-amzn-trace-id x-b3-* x-client-request-id
    x-client-trace-id x-cloud-trace-context x-correlation-id x-datadog-* x-dynatrace
    x-honeycomb-trace x-instana-* x-litellm-call-id x-litellm-trace-id
    x-ms-client-request-id x-ms-correlation-request-id x-ms-request-id x-newrelic-* x-nf-request-id
    x-ot-span-context x-portkey-span-id x-portkey-trace-id x-request-id x-span-id x-trace-id
    x-unique-id
"""
_SDK_TELEMETRY = """
    amz-sdk-* originator user-agent x-amz-user-agent x-app x-client-name x-fern-* x-goog-api-client
    x-ms-useragent x-stainless-* x-user-agent
"""
_PER_RUN = b" ".join(sorted(PER_RUN_HEADERS)).decode()
_SIGNATURES = """
    content-digest content-md5 digest dpop idempotency-key proxy-authorization repeatability-*
    signature signature-input x-amz-content-sha256 x-amz-date x-amz-security-token x-hub-signature*
    x-idempotency-key x-ms-content-sha256 x-ms-date x-signature x-signature-*
"""
_BALANCERS = """
    akamai-* cdn-loop cf-connecting-* cf-ew-via cf-ip* cf-pseudo-ipv4 cf-ray cf-request-id
    cf-visitor client-ip cloudfront-forwarded-proto cloudfront-is-* cloudfront-viewer-* connect-time
    disguised-host fastly-* fly-client-ip fly-forwarded-* fly-region fly-request-id fly-traceparent
    fly-tracestate max-forwards rndr-id total-route-time true-client-ip x-akamai-* x-amz-cf-id
    x-amzn-tls-* x-appengine-request-log-id x-appgw-trace-id x-arr-log-id x-arr-ssl x-azure-clientip
    x-azure-fdid x-azure-ja4-fingerprint x-azure-ref x-azure-requestchain* x-azure-socketip
    x-client-ip x-client-port x-cluster-client-ip x-envoy-attempt-count x-envoy-decorator-operation
    x-envoy-downstream-service-node x-envoy-expected-rq-timeout-ms x-envoy-external-address
    x-envoy-internal x-envoy-is-timeout-retry x-envoy-original-dst-host x-envoy-peer-metadata*
    x-forwarded-client-port x-forwarded-for x-forwarded-port x-forwarded-proto* x-forwarded-scheme
    x-forwarded-server x-forwarded-ssl x-forwarded-tlsversion x-haproxy-server-state
    x-kong-request-id x-original-forwarded-for x-queue-start x-railway-* x-real-ip x-real-port
    x-request-start x-scheme x-timer x-varnish x-vercel-forwarded-for x-vercel-id x-vercel-ip-*
    x-vercel-proxied-for x-vercel-proxy-signature*
"""
_BALANCER_COOKIES = """
    __cf_bm __cflb __cfruid __cfwaitingroom _abck _cfuvid _dd_s _ga _ga_* _gat* _gid ak_bmsc
    applicationgatewayaffinity* arraffinity* aslbsa* awsalb* awselb* bigipserver* bm_sv bm_sz
    cf_clearance do-lb gaesa gcilb gclb heroku-session-affinity incap_ses_* ingresscookie nlbi_*
    nsc_* serverid srv_id ts01* visid_incap_*
"""


def _compile_name_pattern(*name_lists: str) -> re.Pattern[bytes]:
    names = " ".join(name_lists).replace("*", "[^=]*").split()
    return re.compile("|".join(names).encode())


_HEADERS = _compile_name_pattern(
    _TRANSPORT, _TRACING, _SDK_TELEMETRY, _PER_RUN, _SIGNATURES, _BALANCERS
)
_COOKIES = _compile_name_pattern(_BALANCER_COOKIES)


def is_neutral_header(name: bytes) -> bool:
    """`name` must be lowercase."""
    return _HEADERS.fullmatch(name) is not None


def is_balancer_cookie(cookie: bytes) -> bool:
    return _COOKIES.fullmatch(cookie.partition(b"=")[0].lower()) is not None
