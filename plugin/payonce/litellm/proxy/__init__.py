"""The parts of the adapter that run only in the LiteLLM proxy."""
