"""Drive the engine by token ids, a step at a time, with no chat layer and no thread in between."""

import time
import zlib
from collections.abc import Mapping
from concurrent.futures import Future

import torch

from mistral_serve import Settings
from mistral_serve.checkpoint.locate import find_checkpoint
from mistral_serve.checkpoint.source import read_matrices
from mistral_serve.engine.sequence import Sampling, Sequence
from mistral_serve.engine.start import build_engine
from mistral_serve.model.batch import Span
from mistral_serve.schemas.paging import blocks_for
from mistral_serve.schemas.tokens import Prompt

EXACT = {"device": "cpu", "dtype": "float32", "quantization": "none", "kv_cache_tokens": 2048}


def engine_for(folder, **settings):
    settings = Settings(**EXACT | settings | {"model": str(folder)})
    return build_engine(read_matrices(find_checkpoint(settings, weights=False), settings), settings)


def request(prompt, max_tokens, on_token=lambda token: False, **sampling):
    """A sequence, and a future of its reply's token ids."""
    prompt = prompt if isinstance(prompt, Prompt) else Prompt(list(prompt))
    done = Future()

    def finish(error):
        if error:
            done.set_exception(error)
        else:
            done.set_result(sequence.token_ids[sequence.prompt_length :])

    sequence = Sequence(prompt, Sampling(**sampling), max_tokens, on_token=on_token, on_finish=finish)
    return sequence, done


def submit(engine, *arguments, **options):
    sequence, done = request(*arguments, **options)
    engine.scheduler.waiting.append(sequence)
    return sequence, done


def step(engine):
    """Take one step that does something, waiting for a picture's pixels if need be. False if no request is left."""
    deadline = time.monotonic() + 300
    while not engine.step():
        if not (engine.scheduler.running or engine.scheduler.waiting):
            return False
        assert time.monotonic() < deadline, "the engine has requests, and does nothing for them"
        time.sleep(0.002)
    return True


def drain(engine):
    """Step until every request has ended, and return the number of steps."""
    steps = 0
    while step(engine):
        steps += 1
    return steps


def generate(engine, prompts, max_tokens, **sampling):
    futures = [submit(engine, prompt, max_tokens, **sampling)[1] for prompt in prompts]
    drain(engine)
    return [future.result(timeout=0) for future in futures]


@torch.no_grad()
def all_logits(runner, token_ids):
    """Logits at every position of a prompt."""
    table = list(range(1, blocks_for(len(token_ids)) + 1))
    return runner.forward([Span(token_ids, 0, table, outputs=len(token_ids))]).float()


def relative_error(actual, expected):
    return ((actual.float() - expected.float()).norm() / expected.float().norm()).item()


def random_ids(length, seed=0, vocabulary=40000):
    return torch.randint(1000, vocabulary, (length,), generator=torch.Generator().manual_seed(seed)).tolist()


class RandomTensors(Mapping):
    """A Mistral3 checkpoint with random weights, each drawn on the device when it is asked for."""

    def __init__(self, config, device, dtype):
        from transformers import Mistral3Config, Mistral3ForConditionalGeneration

        with torch.device("meta"):
            model = Mistral3ForConditionalGeneration(Mistral3Config(**config | {"tie_word_embeddings": False}))
        self.shapes = {key: tensor.shape for key, tensor in model.state_dict().items()}
        self.device, self.dtype = torch.device(device), dtype

    def __getitem__(self, key):
        values = torch.ones(self.shapes[key], dtype=self.dtype, device=self.device)
        if values.ndim > 1 and not values.is_meta:
            generator = torch.Generator(self.device).manual_seed(zlib.crc32(key.encode()))
            values.normal_(0, 1 if "embed_tokens" in key else values[0].numel() ** -0.5, generator=generator)
        return values

    def __contains__(self, key):
        return key in self.shapes

    def __iter__(self):
        return iter(self.shapes)

    def __len__(self):
        return len(self.shapes)


def random_model(config, device, dtype, quantization=None):
    """transformers' class over the same `RandomTensors`, quantized as it would, a matrix at a time on the device."""
    import bitsandbytes as bnb
    from accelerate import init_empty_weights
    from transformers import Mistral3Config, Mistral3ForConditionalGeneration

    with init_empty_weights():
        model = Mistral3ForConditionalGeneration(Mistral3Config(**config | {"tie_word_embeddings": False}))
    tensors = RandomTensors(config, device, dtype)
    skipped = tuple(quantization.llm_int8_skip_modules or ["lm_head"]) if quantization else ("",)
    for name, module in list(model.named_modules()):
        if getattr(module, "weight", None) is None:
            continue
        values = tensors[f"{name}.weight"]
        if isinstance(module, torch.nn.Linear) and not name.startswith(skipped):
            kind = {"quant_type": quantization.bnb_4bit_quant_type, "compress_statistics": False}
            sizes = (module.in_features, module.out_features)
            layer = bnb.nn.Linear4bit(*sizes, False, quantization.bnb_4bit_compute_dtype, device="meta", **kind)
            layer.weight = bnb.nn.Params4bit(values, requires_grad=False, module=layer, **kind).to(device)
            model.set_submodule(name, layer)
        else:
            module.weight = torch.nn.Parameter(values, requires_grad=False)
    return model.to(device).eval()
