"""What 4-bit costs: how far each quantizer moves a model's predictions. No text that is scored is calibrated on."""

import argparse
import inspect
import re
import shutil
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from random import Random

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from benchmarks import receipts
from benchmarks.common import hardware_name, print_table
from benchmarks.other_quantizers import Rounding, by_bitsandbytes, by_llama_cpp, ggml_library
from mistral_serve import LLM, Settings
from mistral_serve.batch.samples import sample_prompts
from mistral_serve.checkpoint.config import config_of
from mistral_serve.checkpoint.files import StoredTensors
from mistral_serve.checkpoint.locate import find_checkpoint, portable_files
from mistral_serve.checkpoint.prepared.write import prepare
from mistral_serve.engine.start import build_engine
from mistral_serve.model.activations import Activations, product
from mistral_serve.model.weights import Weights
from mistral_serve.quant import Matrices, nf4
from mistral_serve.schemas.model_config import name_of
from testbed import engines, models
from testbed.pictures import image_part

WINDOW = 512
TEXTS = Path(__file__).with_name("texts")
NEAREST, DEFAULT, CALIBRATED = "bitsandbytes", "Ours, by default", "Ours, with --calibrate"


def scored_texts(folder: Path, own: Path | None) -> dict[str, list[list[int]]]:
    """Windows of token ids, by kind."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def windows(text: str, most: int) -> list[list[int]]:
        token_ids = tokenizer.encode(text[: 8 * WINDOW * most], add_special_tokens=False)
        starts = range(0, len(token_ids), WINDOW - 1)[:most]
        return [[tokenizer.bos_token_id, *token_ids[start : start + WINDOW - 1]] for start in starts]

    if own:
        return {own.name: windows(own.read_text(encoding="utf-8"), 16)}
    _, *turns = re.split(r"(?m)^\[(user|assistant)\]$", (TEXTS / "chat.txt").read_text(encoding="utf-8"))
    chat = [{"role": role, "content": text.strip()} for role, text in zip(turns[::2], turns[1::2], strict=True)]
    rendered = transformers.AutoProcessor.from_pretrained(folder).apply_chat_template(chat, tokenize=False)
    return {
        "Prose": windows(" ".join(topics["naming"].split()), 2),
        "Code": windows(inspect.getsource(textwrap)[6000:], 2),
        "Chat": [tokenizer.encode(rendered, add_special_tokens=False)[:WINDOW]],
        "German": windows((TEXTS / "german.txt").read_text(encoding="utf-8"), 1),
    }


def predictions(matrices: Matrices, windows: list[list[int]], **settings: str) -> list[Tensor]:
    """Log-probabilities [tokens - 1, vocabulary] for each window."""
    runner = build_engine(matrices, Settings.parse({"kv_cache_tokens": WINDOW, **settings})).runner
    return [engines.all_logits(runner, window[:-1]).log_softmax(dim=1).cpu() for window in windows]


def matrices_of(folder: Path, replaced: dict[str, Tensor] | None = None) -> Matrices:
    stored = StoredTensors(folder)
    tensors = {key: replaced.get(name_of(key), stored[key]) for key in stored} if replaced else stored
    return Matrices(config_of(Settings(model=str(folder))), tensors)


def mean_squares(folder: Path) -> Iterator[tuple[Tensor, Tensor]]:
    """Each projection's values, and its inputs' mean squares on the text that --calibrate uses."""
    weights = Weights(matrices_of(folder), torch.device("cpu"), torch.float32, "none")
    samples = [prompt.token_ids for prompt in sample_prompts(None, Settings(model=str(folder))) if not prompt.images]
    activations = Activations(weights, [rows.float() for rows in weights.embed(samples)])
    for layer, role, parts in weights.projections():
        inputs, values = activations.inputs(layer, role), [part.expanded() for part in parts]
        activations.advance(role, product(inputs, values))
        yield from ((own, inputs.square().mean(dim=0)) for own in values)


def our_folders(folder: Path, scratch: Path) -> dict[str, Path]:
    settings = Settings(model=str(folder))
    return {
        DEFAULT: prepare(settings, scratch / "default"),
        CALIBRATED: prepare(settings, scratch / "calibrated", sample_prompts(None, settings)),
    }


def compare_predictions(folder: Path, scratch: Path, own_text: Path | None, others: dict[str, Rounding]) -> None:
    by_kind = scored_texts(folder, own_text)
    windows = [window for each in by_kind.values() for window in each]
    sizes = [sum(len(window) - 1 for window in each) for each in by_kind.values()]
    exact = {"quantization": "none", "dtype": "auto" if torch.cuda.is_available() else "float32"}
    truth = torch.cat(predictions(matrices_of(folder), windows, **exact))
    next_tokens = torch.tensor([token_id for window in windows for token_id in window[1:]])

    def contenders() -> Iterator[tuple[str, list[Tensor]]]:
        names, seen = matrices_of(folder).config.projection_names, list(mean_squares(folder))
        for name, rounding in others.items():
            rounded = [rounding(values.float(), squares) for values, squares in seen]
            yield name, predictions(matrices_of(folder, dict(zip(names, rounded, strict=True))), windows, **exact)
        for name, ours in our_folders(folder, scratch).items():
            yield name, predictions(matrices_of(ours), windows, dtype=exact["dtype"])
            if name == DEFAULT and exact["dtype"] != "auto":
                yield "The same, on our CPU kernels", predictions(matrices_of(ours), windows, quantization="none")
                yield "And with 8-bit tables and a 16-bit cache", predictions(matrices_of(ours), windows)

    rows, nearest = [["Unquantized", *[""] * (3 + len(sizes)), f"{F.nll_loss(truth, next_tokens).exp():.2f}"]], None
    for name, found in contenders():
        scores = torch.cat(found)
        divergence = F.kl_div(scores, truth, reduction="none", log_target=True).sum(dim=1)
        means = torch.stack([divergence.mean(), *(each.mean() for each in divergence.split(sizes))])
        nearest = means if nearest is None else nearest
        same, perplexity = (scores.argmax(1) == truth.argmax(1)).float().mean(), F.nll_loss(scores, next_tokens).exp()
        rows.append(
            [name, f"{means[0]:.4f}", *(f"{x:.2f}" for x in means / nearest), f"{same:.1%}", f"{perplexity:.2f}"]
        )
    print(f"{len(truth):,} tokens\n")
    print_table(["", "KL divergence", "Of bitsandbytes'", *by_kind, "Same best token", "Perplexity"], rows)


def compare_receipts(folder: Path, scratch: Path, count: int) -> None:
    """Through the whole engine, on its default kernels."""
    generator, settings = Random(0), Settings(model=str(folder))
    drawn = [receipts.make_receipt(("sharp", "blurred")[number % 2], generator) for number in range(count)]
    quantization = nf4.Nf4().quantization_config(config_of(settings).vision_modules, torch.bfloat16)
    loader = transformers.AutoModelForImageTextToText
    loader.from_pretrained(folder, quantization_config=quantization, device_map="cpu").save_pretrained(
        scratch / NEAREST
    )
    for path in portable_files(folder):
        if path.name != "config.json":
            shutil.copyfile(path, scratch / NEAREST / path.name)

    options, rows = {"json_schema": receipts.SCHEMA, "confidence": True, "temperature": 0, "max_tokens": 150}, []
    for name, model in ({"Unquantized": folder, NEAREST: scratch / NEAREST} | our_folders(folder, scratch)).items():
        with LLM(Settings(model=str(model), quantization="none" if model == folder else "nf4")) as llm:
            asked = [[{"role": "user", "content": [image_part(each.picture), receipts.PROMPT]}] for each in drawn]
            replies = [stream.result() for stream in [llm.stream(messages, **options) for messages in asked]]
        readings = [reading for pair in zip(drawn, replies, strict=True) for reading in receipts.judge(*pair)]
        rows.append([name, receipts.accuracy(readings)])
    print_table(["", "Right fields"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id or a folder (default: the transplant)")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: prose, code, a chat and German)")
    parser.add_argument("--ggml", type=Path, default=ggml_library(), help="llama.cpp's libggml-base.so")
    parser.add_argument("--receipts", type=int, metavar="N", help="count right fields instead, half of them blurred")
    args = parser.parse_args()

    folder = find_checkpoint(Settings(model=args.model or str(models.transplant())), weights=True).folder
    print(f"{args.model or 'Transplant'} on {hardware_name()}\n")
    with tempfile.TemporaryDirectory() as scratch:
        if args.receipts:
            compare_receipts(folder, Path(scratch), args.receipts)
        else:
            others = {NEAREST: by_bitsandbytes, **(by_llama_cpp(args.ggml) if args.ggml else {})}
            compare_predictions(folder, Path(scratch), args.text, others)


if __name__ == "__main__":
    main()
