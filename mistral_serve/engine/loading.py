"""From settings to a running engine. Importing this does not import torch, so the disk can work while that does."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from mistral_serve.checkpoint.files import reading_ahead
from mistral_serve.checkpoint.fingerprint import fingerprint_of, fingerprint_on_volume
from mistral_serve.checkpoint.locate import Checkpoint, fetch_weights, find_checkpoint
from mistral_serve.checkpoint.prepared.manifest import check_prepared, likely_prepared_files
from mistral_serve.errors import SetupError
from mistral_serve.settings import Settings

if TYPE_CHECKING:
    from mistral_serve.engine.thread import EngineThread

Chat = TypeVar("Chat")


def load(
    settings: Settings, read_chat_format: Callable[[Path, str], Chat]
) -> tuple[str, list[Any], Chat, "EngineThread"]:
    """The model's name and fingerprint, what `read_chat_format` makes of its folder and name, and its engine."""
    # Not original weights. They would wait minutes for the quantizer, and a host drops cached pages that lie unused.
    with reading_ahead(likely_prepared_files(settings)):
        # These import torch.
        from mistral_serve.checkpoint.budget import Budget, too_little_memory
        from mistral_serve.checkpoint.config import servable_config
        from mistral_serve.checkpoint.prepared.volume import copy_or_source, prepared_folder
        from mistral_serve.checkpoint.source import read_matrices
        from mistral_serve.engine.start import start_engine
        from mistral_serve.runtime import hardware

        if hardware.choose_device(settings).type == "cpu" and "model" not in settings.model_fields_set:
            raise SetupError(
                "There is no GPU to run on, and the default model (24B, a 48 GB download) needs one. "
                f"Try a small model with --model demo, or MISTRAL_SERVE_MODEL=demo. {hardware.DRIVER_ADVICE}"
            )
        # All that the small files can tell is judged before the weights are downloaded.
        checkpoint = copy_or_source(settings) if settings.prepared_dir else find_checkpoint(settings, weights=False)
        if checkpoint.revision is None:  # a folder, so its weights are there already
            check_prepared(checkpoint.folder)
        chat = read_chat_format(checkpoint.folder, checkpoint.name)
        if shortfall := Budget.here(servable_config(checkpoint, settings), settings).shortfall:
            raise too_little_memory(shortfall)

        folder = prepared_folder(checkpoint, settings) if settings.prepared_dir else fetch_weights(checkpoint, settings)
        fingerprint = (fingerprint_on_volume if settings.prepared_dir else fingerprint_of)(checkpoint, settings)
        if folder != checkpoint.folder:
            checkpoint = Checkpoint(checkpoint.name, None, folder)
        return checkpoint.name, fingerprint, chat, start_engine(read_matrices(checkpoint, settings), settings)
