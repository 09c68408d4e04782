"""The objects that one process constructs at start-up, and their periodic maintenance."""
