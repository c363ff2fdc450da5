"""Mistral Small 3.1, text and images, in 4-bit on one GPU.

The names in `__all__` are the public Python API. Every submodule is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from mistral_serve.errors import EngineError, InvalidRequest, MistralServeError, SetupError

if TYPE_CHECKING:
    from mistral_serve.entrypoints.mlflow import log_mlflow_model
    from mistral_serve.generation import Generation
    from mistral_serve.llm import LLM
    from mistral_serve.schemas import ChatRequest, Delta, Reply
    from mistral_serve.settings import Settings

__version__ = "0.2.0"
__all__ = [
    "LLM", "ChatRequest", "Delta", "EngineError", "Generation", "InvalidRequest", "MistralServeError", "Reply",
    "Settings", "SetupError", "log_mlflow_model",
]  # fmt: skip

# Imported on first use: Inferless's CLI loads app.py, and so this package, where only pydantic is installed.
_MODULES = {
    "LLM": "llm",
    "ChatRequest": "schemas",
    "Delta": "schemas",
    "Generation": "generation",
    "Reply": "schemas",
    "Settings": "settings",
    "log_mlflow_model": "entrypoints.mlflow",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
