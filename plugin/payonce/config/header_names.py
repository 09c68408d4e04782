"""Request headers that a cache rule can never ignore."""

CREDENTIAL_HEADERS = frozenset(
    {
        *(b"authorization", b"api-key", b"x-api-key", b"x-goog-api-key"),
        *(b"ocp-apim-subscription-key", b"x-litellm-api-key"),
    }
)
# Headers whose value is copied to the ledger, mapped to their `CacheControls` field.
LABEL_HEADERS = {
    b"x-payonce-prompt-version": "prompt_version",
    b"x-payonce-prefix-revision": "prefix_revision",
    b"x-payonce-builder-revision": "builder_revision",
}
CONTROL_HEADERS = frozenset(
    {b"cache-control", b"x-payonce-reuse", b"x-payonce-revision", *LABEL_HEADERS}
)
