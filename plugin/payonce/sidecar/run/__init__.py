"""`payonce run`: the sidecar, started for one command."""
