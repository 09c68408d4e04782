"""Prices, the estimate before a call and the cost after it."""
