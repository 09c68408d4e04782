"""What may be reused, and under which key."""
