"""From a URL, a path or bytes to a `Document`. Nothing here knows a model."""
