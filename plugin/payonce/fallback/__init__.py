"""Fallback detection, and the conversion of a request for a fallback target."""
