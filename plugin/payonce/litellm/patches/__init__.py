"""Patches of private LiteLLM code. Budgets are still enforced if any one of them is disabled."""

from payonce.litellm.patches import calls, hits, http, proxy, router, rust

PATCHES = (calls.PATCH, hits.PATCH, http.PATCH, router.PATCH, rust.PATCH, proxy.PATCH)


def install() -> None:
    for patch in PATCHES:
        patch.install()
