"""Report content, and its rendering as terminal output, HTML and CSV."""
