"""The console: one page, and the admin routes that supply its data."""
