"""Cassettes: the recorded requests and responses of `payonce run`."""
