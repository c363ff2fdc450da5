"""Which kernels serve a model on a device."""

import torch

from mistral_serve.kernels import Kernels
from mistral_serve.schemas.model_config import ModelConfig
from mistral_serve.settings import Settings


def choose_kernels(
    config: ModelConfig, settings: Settings, device: torch.device, dtype: torch.dtype, room_for_copies: int
) -> Kernels:
    """`room_for_copies` is the bytes that expanded copies of 4-bit matrices may take."""
    if device.type == "cuda":
        from mistral_serve.kernels.gpu.choice import gpu_kernels

        return gpu_kernels(config, settings, device, dtype, room_for_copies)
    from mistral_serve.kernels.cpu.choice import cpu_kernels

    return cpu_kernels(config, settings, dtype, room_for_copies)
