"""POST routes that are known to start no billed work. `payonce serve` meters all the others."""

import re

from payonce.formats import MAX_PATH_LENGTH, as_forwarded

# A path parameter. It excludes `:`, which introduces a method in Google's APIs.
_ID = r"[^/:]+"

# Matched under any prefix.
_ACTIONS = (
    rf"/{_ID}[/:]cancel",
    r"/(count_tokens|input_tokens|tokenize|detokenize|moderations)",
    r":(countTokens|computeTokens|fetchPredictOperation)",
    r"/models/count-tokens:rawPredict",
    r"/(completions|messages|responses|chat)/(render|derender)",
)

# Matched at the root, after an API version such as `/v1beta`, or after Azure's `/openai`.
_PROVIDER_RESOURCES = (
    # Administration
    r"organizations?(/[^:]+)?",
    rf"projects/{_ID}/((groups|users)/{_ID}/)?roles(/{_ID})?",
    r"(vaults|credentials|tunnels|user_profiles|compliance|webhook_endpoints)(/[^:]+)?",
    rf"webhooks(/{_ID}:(ping|rotateSigningSecret))?",
    # Stored objects and definitions, which run no model until another route uses them
    r"files(:register)?",
    r"(uploads|skills|memory_stores|environments)(/[^:]+)?",
    rf"assistants(/{_ID})?",
    # Mistral runs a model for a POST to `/conversations` and to `/conversations/{id}`.
    rf"conversations/{_ID}/items",
    r"agents/(environments/templates|history_stores|memory_stores)(/[^:]+)?",
    rf"agents(/templates|/agent_{_ID}(/archive)?)?",
    rf"threads(/thread_{_ID}(/messages(/{_ID})?|/runs/{_ID})?)?",
    rf"evals(/eval_{_ID})?",
    rf"chat/completions/chatcmpl{_ID}",
    r"audio/voice_consents(/[^:]+)?",
    rf"fine_tuning/(alpha/graders/validate|checkpoints/[^/]+/permissions|jobs/{_ID}/pause)",
    # Stopping work that is billed while it runs
    rf"(realtime/calls|live/sessions)/{_ID}/(hangup|reject|refer)",
    rf"(agents/automations|deployments)/{_ID}/pause",
    rf"(deployments|dreams|sessions(/{_ID}/threads)?)/{_ID}/archive",
)
_SERVER_MANAGEMENT = (
    # Ollama
    r"api/(show|pull|push|create|copy|me|signout|blobs/[^/]+)",
    # llama.cpp
    r"apply-template|props|lora-adapters|slots(/\d+)?|models/(load|unload)",
    # vLLM and SGLang
    r"ping|sleep|wake_up|pause|resume|abort_requests?|(pause|continue)_generation",
    r"(load|unload)_lora_adapter\w*|reset_\w+_cache|flush_cache|(start|stop)_profile",
    r"(init|destroy|begin|start|end|finish|update|send|get)_weights?(_\w+)?|weights_checker",
    r"(release|resume)_memory_occupation|(open|close)_session|(add|remove)_external_corpus",
    r"(start|stop|dump)_expert_distribution_record|(is_scaling|scale)_elastic_ep",
    r"set_internal_state|set_trace_level|configure_logging|freeze_gc|slow_down|pd_role_switch",
    r"collective_rpc|parse_function_call|separate_reasoning",
    r"checkpoint/(prepare|restore)|fault_tolerance/apply|hicache/storage-backend/clear",
)

_RESOURCES = "|".join(_PROVIDER_RESOURCES + _SERVER_MANAGEMENT)
_PREFIX = r"(^|/v\d\w{0,8}|/openai)"
_FREE_PATH = re.compile(rf"({'|'.join(_ACTIONS)}|{_PREFIX}/({_RESOURCES}))$", re.IGNORECASE)


def is_free_route(path: str) -> bool:
    """Whether percent-decoded `path` is free both as sent and as a proxy may normalize it."""
    if len(path) > MAX_PATH_LENGTH:
        return False
    return all(map(_FREE_PATH.search, (path.rstrip("/"), as_forwarded(path))))
