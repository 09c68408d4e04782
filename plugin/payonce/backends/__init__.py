"""SQLite and Redis connections."""
