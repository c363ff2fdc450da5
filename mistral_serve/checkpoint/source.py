"""A checkpoint's tensors as the model that they mean: out of FP8, and with its adapter merged."""

import logging

from mistral_serve.checkpoint.files import StoredTensors, Tensors
from mistral_serve.checkpoint.locate import Checkpoint
from mistral_serve.checkpoint.lora import Merged
from mistral_serve.checkpoint.prepared.manifest import check_prepared
from mistral_serve.quant.fp8 import Dequantized
from mistral_serve.runtime.hardware import choose_device
from mistral_serve.schemas.model_config import ModelConfig
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)


def read_tensors(checkpoint: Checkpoint, config: ModelConfig, settings: Settings) -> Tensors:
    """Call `fetch_weights` first."""
    base, device = checkpoint.base or checkpoint, choose_device(settings)
    recipe = check_prepared(base.folder)
    if recipe and recipe.base == f"{recipe.model}@{recipe.revision}":
        log.warning(
            "%s was prepared from full weights and an adapter in one folder. If those weights were merged already, it "
            "holds the adapter twice: remove the adapter's files from %s, and prepare it again.",
            base.folder,
            recipe.model,
        )
    tensors = Dequantized(StoredTensors(base.folder), config.fp8_block, device)
    if checkpoint.adapter is None:
        return tensors
    log.info("Merging the adapter %s into the weights of %s", checkpoint.name, base.name)
    return Merged(tensors, checkpoint.adapter, device, for_nf4=settings.quantization == "nf4")
