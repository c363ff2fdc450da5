"""Put an engine together: choose its kernels, load its weights, give the cache what is left, and prove it."""

import logging
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

from mistral_serve.checkpoint.budget import Budget, GiB, too_little_memory
from mistral_serve.engine.blocks import BlockPool
from mistral_serve.engine.guessing import LONGEST_MATCH, Guessing
from mistral_serve.engine.pictures import Pictures
from mistral_serve.engine.scheduler import Scheduler
from mistral_serve.engine.step import Engine
from mistral_serve.engine.thread import EngineThread
from mistral_serve.errors import SetupError
from mistral_serve.kernels.cpu.choice import cpu_kernels
from mistral_serve.kernels.gpu.choice import gpu_kernels
from mistral_serve.model.batch import Span
from mistral_serve.model.decoder import Decoder
from mistral_serve.model.graphs import capture_graphs
from mistral_serve.model.runner import Runner
from mistral_serve.model.tower import Tower
from mistral_serve.model.weights import Weights
from mistral_serve.quant import Matrices, held_format
from mistral_serve.runtime import hardware
from mistral_serve.runtime.logs import key_values
from mistral_serve.schemas.model_config import ModelConfig
from mistral_serve.schemas.paging import BLOCK_SIZE, blocks_for
from mistral_serve.settings import Settings

log = logging.getLogger(__name__)

REMEMBERED_IMAGE_TOKENS = 16384  # five full-size pictures, or 160 MiB at the real shapes
CHEAP_CPU_ROWS = 12
CHEAP_GPU_ROWS = 32  # by arithmetic, an A100 multiplies so many in less time than it reads the weights


def start_engine(matrices: Matrices, settings: Settings) -> EngineThread:
    try:
        thread = EngineThread(build_engine(matrices, settings), partial(warm_up, settings))
    except torch.OutOfMemoryError:
        raise too_little_memory("the GPU ran out while the model was loading") from None
    _log_start(thread, matrices.config, settings)
    return thread


def build_engine(matrices: Matrices, settings: Settings) -> Engine:
    config, device = matrices.config, hardware.choose_device(settings)
    dtype, budget = hardware.choose_dtype(settings, device), Budget.here(config, settings)
    hardware.adopt(device)
    weights = Weights(matrices, device, dtype, settings.quantization)
    if device.type == "cpu":
        kernels = cpu_kernels(config, settings, dtype)
    else:
        kernels = gpu_kernels(config, settings, device, dtype, budget.room_for_copies)
    decoder = Decoder(weights, kernels)
    pictures = None
    if config.vision_modules:
        remembered = REMEMBERED_IMAGE_TOKENS if settings.prefix_cache else 0
        pictures = Pictures(Tower(weights), ThreadPoolExecutor(1, "pictures"), remembered)

    blocks = blocks_for(budget.tokens_in(hardware.free_memory(device)))
    scheduler = Scheduler(
        BlockPool(blocks),
        max_batch_size=settings.max_batch_size,
        tokens_per_step=settings.tokens_per_step or (4096 if device.type == "cuda" else 128),
        prefix_cache=settings.prefix_cache,
        guessing=guessing_for(settings, device.type, kernels.extra_rows_are_cheap),
    )
    return Engine(scheduler, Runner(decoder, decoder.new_cache(blocks + 1)), pictures)  # one is the padding block


def guessing_for(settings: Settings, device_type: str, extra_rows_are_cheap: bool) -> Guessing:
    """A step's first rows cost little, since it waits for the weights to be read. A CPU has few such rows."""
    if extra_rows_are_cheap:
        copied_rows, shortest_match = CHEAP_GPU_ROWS, 2  # a match of two tokens is often wrong
    else:
        copied_rows, shortest_match = CHEAP_CPU_ROWS if device_type == "cpu" else LONGEST_MATCH, 3
    dictated_rows = max(settings.max_batch_size, CHEAP_GPU_ROWS)
    return Guessing(dictated_rows, copied_rows if settings.prompt_lookup else 0, shortest_match)


@torch.no_grad()
def warm_up(settings: Settings, engine: Engine) -> None:
    runner, device = engine.runner, engine.runner.decoder.device
    hardware.adopt(device)
    if device.type == "cuda" and settings.cuda_graphs:
        rows = engine.scheduler.guessing.dictated_rows
        runner.graphs = capture_graphs(runner.decoder, runner.cache, hardware.cuda_capture(device), rows)
    _prove(runner)
    hardware.release_memory(device)


def _prove(runner: Runner) -> None:
    """Every fast path falls back if it fails, so only a real prefill and decode show that anything works at all."""
    # A prompt's first chunk and a later one attend in different ways.
    prefill = [Span([0, 1], start=0, table=[1], outputs=0), Span([1, 0], start=2, table=[1], outputs=1)]
    decode = [Span([1], start=4, table=[1], outputs=1)]
    try:
        finite = all(runner.forward(spans).isfinite().all() for spans in (prefill, decode))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise SetupError(f"The model cannot compute on {runner.decoder.device}: {error!r:.500}") from error
    if not finite:
        raise SetupError("The model computes NaN or infinity. Its weights are damaged, or need another --dtype.")


def _log_start(thread: EngineThread, config: ModelConfig, settings: Settings) -> None:
    """After the warm-up, in which a kernel may still give way to its twin."""
    device, stats = hardware.choose_device(settings), thread.stats()
    fields = {
        "device": f"{device} ({hardware.card(device).name})" if device.type == "cuda" else str(device),
        "dtype": str(hardware.choose_dtype(settings, device)).removeprefix("torch."),
        "quantization": held_format(config, settings.quantization).name,
        "weights_gib": round(Budget.here(config, settings).weight_bytes / GiB, 2),
        "cache_tokens": stats.blocks_total * BLOCK_SIZE,
        "context": thread.context_length,
        "kernels": ",".join(f"{job}:{name}" for job, name in sorted(stats.kernels.items())),
    }
    log.info("Engine: %s", key_values(fields), extra={"fields": fields})
