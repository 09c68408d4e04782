"""`payonce demo`: sends requests to the mock provider and shows the results."""
