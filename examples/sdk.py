"""The LiteLLM SDK with the callback: three requests, of which one is a cache hit.

export OPENAI_API_KEY=sk-...    # and OPENAI_BASE_URL for another endpoint
PAYONCE_CACHE_ENABLED=true python examples/sdk.py
payonce report
"""

import litellm

from payonce import Refused
from payonce.litellm import callback

litellm.callbacks = [callback]

for tenant in ("acme", "acme", "globex"):
    try:
        response = litellm.completion(
            model="openai/gpt-4o-mini",
            messages=[{"role": "user", "content": "What is the capital of Portugal?"}],
            temperature=0,
            max_tokens=50,
            # Without a tenant, all callers with the same provider key share a cache and a budget.
            metadata={"payonce_tenant": tenant},
        )
    except Refused as refusal:
        print(f"{tenant}: refused ({refusal.code})")
    else:
        print(f"{tenant}: {response.choices[0].message.content} ({response.id})")
