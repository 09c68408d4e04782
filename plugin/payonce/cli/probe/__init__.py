"""`payonce probe`."""
