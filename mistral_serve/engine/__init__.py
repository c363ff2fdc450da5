"""Token ids in, token ids out. The only part of the package that imports torch."""
