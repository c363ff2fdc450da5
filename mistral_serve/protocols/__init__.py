"""Wire formats, with no transport. Each reads a `ChatRequest`, writes a `Reply`, and names errors in its own terms."""
