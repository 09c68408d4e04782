"""Builds the console's HTML page. It contains no data, so it needs no token."""

import base64
from functools import cache
from hashlib import sha256
from pathlib import Path

PAGE_PATH = "/payonce/console"
PAGE_SUFFIXES = (PAGE_PATH, f"{PAGE_PATH}/")

_STATIC = Path(__file__).with_name("static")
# Concatenated into one script, in this order.
_SCRIPTS = (
    *("dom", "text", "api", "view", "chart", "spend", "requests"),
    *("budgets", "pending", "advice", "cache", "main"),
)


@cache
def build_page() -> tuple[bytes, dict[str, str]]:
    """Return the body and headers. Style and script are inline, so any path prefix works."""
    style = _read_static_file("console.css")
    script = "\n".join(_read_static_file(f"{name}.js") for name in _SCRIPTS)
    page = _read_static_file("console.html")
    page = page.replace("<!-- style -->", f"<style>{style}</style>")
    page = page.replace("<!-- script -->", f'<script type="module">{script}</script>')
    policy = (
        f"default-src 'none'; script-src {_hash_source(script)}; style-src {_hash_source(style)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
    headers = {
        "content-type": "text/html; charset=utf-8",
        "content-security-policy": policy,
        "cache-control": "no-store",
        "cross-origin-opener-policy": "same-origin",
        "referrer-policy": "no-referrer",
        "x-content-type-options": "nosniff",
    }
    return page.encode(), headers


def _read_static_file(name: str) -> str:
    return (_STATIC / name).read_text(encoding="utf-8")


def _hash_source(source: str) -> str:
    return f"'sha256-{base64.b64encode(sha256(source.encode()).digest()).decode()}'"
