# PAYONCE_POLICY_FILE=examples/policy.yaml
# Every section is optional. An edit takes effect within a second, unless it has a mistake.

# US dollars for one token, under LiteLLM's keys. These win over the deployment's and the table's.
prices:
  house-model:
    input_cost_per_token: 0.2e-6
    output_cost_per_token: 0.8e-6
    cache_read_input_token_cost: 0.05e-6
    max_output_tokens: 8192         # reserved when a request sets no limit

# Names that the price table does not know, such as an Azure deployment's.
aliases:
  prod-chat: azure/gpt-4o

# US dollars. Every rule that fits an attempt applies.
budgets:
  - {per: team, limit: 50, period: month}
  - {per: team, name: search, limit: 500, period: month}    # replaces the line above for this team
  - {per: tenant, model: "gpt-5*", limit: 5, period: day}

# US dollars in each budget period, in place of PAYONCE_BUDGET_PER_TENANT.
tenants:
  acme:
    budget: 250
  trial:
    budget: 0                       # no paid work

revisions:
  cache: 2026-03-01                 # change it, and no earlier answer is served
  prompt_builder: builder-7         # these two only label attempts in the ledger
  stable_prefix: support-v3

fallback:
  cache_writes: false               # a fallback is rarely used twice, so pay for no cache write

# The provider's prompt cache. The first entry that fits the model and the endpoint applies.
prompt_cache:
  - model: claude-*
    endpoint_family: anthropic_messages
    mode: explicit                  # add a hint where the request has none
    ttl: 5m                         # or 1h
    min_prefix_tokens: 4096         # a shorter prefix gets no hint
    expected_evidence: [cache_read_tokens, cache_write_tokens]
  - model: gpt-*
    mode: implicit                  # the provider caches unasked
    min_prefix_tokens: 1024
    expected_evidence: [cache_read_tokens]
