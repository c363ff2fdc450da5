"""The ways to answer a group of prompts that arrive together. All are greedy, and never stop early."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
import transformers

from mistral_serve import Settings
from mistral_serve.checkpoint.config import parse_config
from mistral_serve.checkpoint.files import StoredTensors
from mistral_serve.engine.start import start_engine
from mistral_serve.quant import Matrices, nf4
from mistral_serve.runtime import hardware
from mistral_serve.schemas.model_config import ModelConfig
from mistral_serve.schemas.model_files import read_optional_json
from testbed import engines, models


@dataclass(frozen=True)
class Timing:
    seconds: float  # until the last reply ends
    first_token: float  # the mean over the callers


Answer = Callable[[list[list[int]]], Timing]


@dataclass(frozen=True)
class Workload:
    real_shapes: bool
    layers: int
    tokens: int

    @property
    def device(self) -> torch.device:
        return hardware.choose_device(Settings())

    @property
    def dtype(self) -> torch.dtype:
        return hardware.choose_dtype(Settings(), self.device)

    @property
    def config(self) -> ModelConfig:
        if self.real_shapes:
            return parse_config(models.mistral3_config(models.REAL_TEXT | {"num_hidden_layers": self.layers}))
        return parse_config(read_optional_json(models.transplant() / "config.json"))

    def tensors(self) -> Mapping[str, torch.Tensor]:
        if self.real_shapes:
            return engines.RandomTensors(self.config.source, self.device, self.dtype)
        return StoredTensors(models.transplant())

    def prompts(self, count: int) -> list[list[int]]:
        if self.real_shapes:
            return [engines.random_ids(30 + index % 8, seed=index) for index in range(count)]
        tokenizer = transformers.AutoTokenizer.from_pretrained(models.transplant())
        forms = [
            "Describe {}.",
            "Write a short story about {}.",
            "What should a child know about {}?",
            "Why do people like {}?",
        ]
        topics = [
            "a lighthouse",
            "the moon",
            "old maps",
            "a train at night",
            "bees",
            "rain",
            "a violin",
            "the deep sea",
        ]
        questions = [forms[index % 4].format(topics[(index + index // 8) % 8]) for index in range(count)]
        return [tokenizer.encode(f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n") for text in questions]

    def model(self, dtype: torch.dtype, quantization: Any = None) -> Any:
        quantization = quantization or nf4.Nf4().quantization_config(self.config.vision_modules, dtype)
        if self.real_shapes:
            return engines.random_model(self.config.source, self.device, dtype, quantization)
        return transformers.Mistral3ForConditionalGeneration.from_pretrained(
            models.transplant(), dtype=dtype, device_map={"": self.device}, quantization_config=quantization
        )


@contextmanager
def tutorial(work: Workload) -> Iterator[Answer]:
    """`load_in_4bit=True` and nothing else: FP4, computed in float32. It is given one prompt at a time."""
    yield _generate(work.model(torch.bfloat16, transformers.BitsAndBytesConfig(load_in_4bit=True)), work.tokens)


@contextmanager
def padded(work: Workload, dtype: torch.dtype) -> Iterator[Answer]:
    yield _generate(work.model(dtype), work.tokens)


def _generate(model: Any, tokens: int) -> Answer:
    def answer(prompts: list[list[int]]) -> Timing:
        width, times = max(map(len, prompts)), []

        def note_time(token_ids: torch.Tensor, scores: torch.Tensor, **_: object) -> torch.Tensor:
            hardware.synchronize(model.device)  # `generate` waits here anyway, to see whether it is done
            times.append(time.perf_counter())
            return token_ids.new_zeros(len(token_ids), dtype=torch.bool)

        began = time.perf_counter()
        token_ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts], device=model.device)
        options = {"max_new_tokens": tokens, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        output = model.generate(
            token_ids, attention_mask=(token_ids > 0).long(), stopping_criteria=[note_time], **options
        )
        assert output.shape[1] == width + tokens
        return Timing(times[-1] - began, times[0] - began)

    return answer


@contextmanager
def continuous(work: Workload) -> Iterator[Answer]:
    """transformers' own continuous batching, with the same compute type and cache size as ours."""
    generation = transformers.GenerationConfig(max_new_tokens=work.tokens, do_sample=False, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        page_size=32, num_blocks=_cache_tokens(work) // 32, max_batch_tokens=512, allow_block_sharing=False
    )
    model = work.model(work.dtype)
    with model.continuous_batching_context_manager(generation, continuous_batching_config=batching) as manager:

        def answer(prompts: list[list[int]]) -> Timing:
            began = time.perf_counter()
            manager.add_requests(prompts, max_new_tokens=work.tokens, record_timestamps=True)
            patience = 30 if work.device.type == "cuda" else 600  # if its thread dies, nothing else ends the wait
            replies = list(islice(iter(partial(manager.get_result, timeout=patience), None), len(prompts)))
            seconds = time.perf_counter() - began
            assert [len(reply.generated_tokens) for reply in replies] == [work.tokens] * len(prompts)
            return Timing(seconds, sum(reply.timestamps[0] - began for reply in replies) / len(replies))

        yield answer


@contextmanager
def ours(work: Workload, custom_kernels: bool) -> Iterator[Answer]:
    """With no prefix cache and no prompt lookup, which would profit from the benchmark's repeats."""
    settings = Settings(
        custom_kernels=custom_kernels, kv_cache_tokens=_cache_tokens(work), prefix_cache=False, prompt_lookup=False
    )
    with closing(start_engine(Matrices(work.config, work.tensors()), settings)) as engine:

        def answer(prompts: list[list[int]]) -> Timing:
            began = time.perf_counter()
            firsts: dict[int, float] = {}

            def note(caller: int, token: object) -> bool:
                firsts.setdefault(caller, time.perf_counter() - began)
                return False

            requests = [engines.request(prompt, work.tokens, partial(note, at)) for at, prompt in enumerate(prompts)]
            engine.add(*(sequence for sequence, _ in requests))
            assert all(len(reply.result()) == work.tokens for _, reply in requests)
            return Timing(time.perf_counter() - began, sum(firsts.values()) / len(prompts))

        yield answer


def _cache_tokens(work: Workload) -> int:
    return 32 * (64 + -(-work.tokens // 32) * 32)
