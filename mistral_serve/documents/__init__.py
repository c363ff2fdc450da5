"""URLs and files to bytes, and bytes to pictures. Nothing here knows a model."""
