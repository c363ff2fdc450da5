"""Folders that hold a model quantized once: writing one whole, knowing it again, and sharing it on a volume."""
