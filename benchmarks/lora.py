"""How much of an adapter's effect survives NF4. It trains one with PEFT, to read Python's reference in capitals."""

import argparse
import tempfile
from pathlib import Path
from pydoc_data.topics import topics
from unittest import mock

import peft
import torch
import transformers

from benchmarks.common import hardware_name, print_table
from mistral_serve import Settings
from mistral_serve.checkpoint.adapter import ADAPTER_CONFIG
from mistral_serve.checkpoint.prepared.write import prepare
from mistral_serve.quant import Quantizer, nf4
from testbed import engines, family, models

WINDOW = 128


def train(base: Path, windows: torch.Tensor, folder: Path) -> None:
    """With the settings that most tutorials give, and a window a step."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=r".*language_model.*_proj")
    model = peft.get_peft_model(family.reference(base), config)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-4)
    for window in windows.split(1):
        model(input_ids=window, labels=window).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(str(folder), save_embedding_layers=False)


def loss(folder: Path, windows: torch.Tensor, quantization: str) -> float:
    """In nats a token, through our engine in exact arithmetic."""
    runner = engines.engine_for(folder, quantization=quantization, kv_cache_tokens=WINDOW).runner
    logits = torch.cat([engines.all_logits(runner, window[:-1].tolist()) for window in windows])
    return torch.nn.functional.cross_entropy(logits, windows[:, 1:].flatten()).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30, help="of training")
    parser.add_argument("--windows", type=int, default=8, help=f"of {WINDOW} tokens, held out to measure on")
    args = parser.parse_args()

    base = models.transplant()
    text = " ".join(" ".join(topics.values()).upper().split())
    token_ids = transformers.AutoTokenizer.from_pretrained(base).encode(text, add_special_tokens=False)
    windows = torch.tensor(token_ids).unfold(0, WINDOW, WINDOW)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    held_out = windows[-args.windows :]

    with tempfile.TemporaryDirectory() as scratch:
        adapter = Path(scratch) / "adapter"
        train(base, windows[: args.steps], adapter)
        packed = prepare(Settings(model=str(base), device="cpu"), Path(scratch) / "packed")
        whole, quantized = loss(base, held_out, "none"), loss(packed, held_out, "nf4")
        rows = [("Unquantized", whole, loss(adapter, held_out, "none"))]
        rows.append(("Merged, then NF4", quantized, loss(adapter, held_out, "nf4")))
        family.edit_json(adapter / ADAPTER_CONFIG, base_model_name_or_path=str(packed))
        rows.append(("4-bit base, rounded at random", quantized, loss(adapter, held_out, "nf4")))
        with mock.patch.object(nf4.Nf4, "changed", Quantizer.changed):
            rows.append(("4-bit base, rounded to the nearest", quantized, loss(adapter, held_out, "nf4")))

    gain = rows[0][1] - rows[0][2]
    print(f"Transplant on {hardware_name()}, {args.steps} steps, {held_out[:, 1:].numel():,} tokens held out\n")
    print_table(
        ["", "Loss without the adapter", "With it", "Share of the unquantized gain"],
        [[name, f"{before:.3f}", f"{after:.3f}", f"{(before - after) / gain:.0%}"] for name, before, after in rows],
    )


if __name__ == "__main__":
    main()
