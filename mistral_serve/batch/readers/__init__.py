"""INPUT, as rows."""
