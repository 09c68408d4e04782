"""Caller identities, their digests and their stored names."""
