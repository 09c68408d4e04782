"""The sections of the policy file."""
