"""Wire formats, with no transport. Each is a `WireFormat` in a file of its own, and `formats` lists those served."""
