# The stock LiteLLM proxy with payonce. Settings come from PAYONCE_ variables.
#
#   export OPENAI_BASE_URL=https://api.openai.com/v1 OPENAI_API_KEY=sk-...
#   export ANTHROPIC_BASE_URL=https://api.anthropic.com ANTHROPIC_API_KEY=sk-ant-...
#   export LITELLM_MASTER_KEY=sk-...
#   PAYONCE_CACHE_ENABLED=true PAYONCE_BUDGET_PER_TENANT=5 litellm --config examples/config.yaml

model_list:
  - model_name: chat
    litellm_params:
      model: openai/gpt-4o-mini
      api_base: os.environ/OPENAI_BASE_URL
      api_key: os.environ/OPENAI_API_KEY
  - model_name: backup
    litellm_params:
      model: anthropic/claude-haiku-4-5
      api_base: os.environ/ANTHROPIC_BASE_URL
      api_key: os.environ/ANTHROPIC_API_KEY

router_settings:
  num_retries: 0
  fallbacks:
    - chat: [backup]

litellm_settings:
  callbacks: payonce.litellm.callback

general_settings:
  master_key: os.environ/LITELLM_MASTER_KEY
