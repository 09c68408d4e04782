"""`payonce serve`: a reverse proxy to one upstream, and the authorization of its callers."""
