"""The SQLite budget store. It has its own database, so cache eviction cannot affect it."""
