"""The steps of a request: parse, look up, reserve, settle, store, record. Start at `request.py`."""
