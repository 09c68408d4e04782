"""Backs up data that only Redis or only one machine has. Requires `redis`."""
