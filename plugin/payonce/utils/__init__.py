"""Helpers that depend on no other part of payonce."""
