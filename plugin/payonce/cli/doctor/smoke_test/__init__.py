"""Tests the installed LiteLLM against the mock provider, in a subprocess."""
