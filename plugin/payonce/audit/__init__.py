"""The audit log: a record of each change to a budget, the config or the cache."""
