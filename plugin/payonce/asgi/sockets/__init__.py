"""WebSockets that run a model: refused once a budget is spent, and metered by the response."""
