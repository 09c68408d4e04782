"""Counters that every worker adds to, and their Prometheus form."""
