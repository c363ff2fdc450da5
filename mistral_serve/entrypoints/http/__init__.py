"""The HTTP server. A request passes `gate`; one that generates then becomes a `Call`, which `routes` translates."""

from mistral_serve.entrypoints.http.app import create_app

__all__ = ["create_app"]
