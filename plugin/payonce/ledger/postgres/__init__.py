"""The PostgreSQL ledger, shared between machines."""
