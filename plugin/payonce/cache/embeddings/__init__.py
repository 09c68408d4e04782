"""Per-input caching of embeddings: splitting requests and merging responses."""
