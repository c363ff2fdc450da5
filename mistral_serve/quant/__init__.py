"""The formats in which weights are stored and multiplied."""
