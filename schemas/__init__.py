"""The Inferless app's wire contract. The JSON files here are written by `python -m schemas.generate`."""

from app import RequestObjects, ResponseObjects

__all__ = ["RequestObjects", "ResponseObjects"]
