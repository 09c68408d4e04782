"""Budget rules, reservation, settlement and alerts, with their SQLite and Redis stores."""
