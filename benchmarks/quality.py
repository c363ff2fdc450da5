"""What 4-bit costs, and what our kernels' rounding adds: perplexity and the best token, through our engine."""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import torch
import transformers

from benchmarks.common import hardware_name, print_table
from mistral_serve import Settings
from mistral_serve.checkpoint.locate import find_checkpoint
from testbed import engines, models

WINDOW = 512


def score(folder: Path, windows: list[list[int]], **settings: str) -> tuple[float, torch.Tensor]:
    """Perplexity over the windows, and the best token at each position."""
    runner = engines.engine_for(folder, device="auto", kv_cache_tokens=WINDOW, **settings).runner
    losses, best = [], []
    for window in windows:
        logits = engines.all_logits(runner, window[:-1]).cpu()
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(window[1:]), reduction="none"))
        best.append(logits.argmax(dim=1))
    return math.exp(torch.cat(losses).mean()), torch.cat(best)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a hub id or a folder (default: the transplant)")
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's own language reference)")
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens each, spread over the text")
    args = parser.parse_args()

    folder = find_checkpoint(Settings(model=args.model or str(models.transplant())), weights=True).folder
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = args.text.read_text(encoding="utf-8") if args.text else " ".join(" ".join(topics.values()).split())
    token_ids = tokenizer.encode(text, add_special_tokens=False)
    starts = range(0, len(token_ids) - 1, max(WINDOW, len(token_ids) // args.windows))[: args.windows]
    windows = [[tokenizer.bos_token_id, *token_ids[start : start + WINDOW]] for start in starts]

    # In float32 the unquantized 24B model would fit no card.
    full, full_best = score(
        folder, windows, quantization="none", dtype="auto" if torch.cuda.is_available() else "float32"
    )
    exact, exact_best = score(folder, windows, quantization="nf4", dtype="float32")
    ours, ours_best = score(folder, windows, quantization="nf4", dtype="auto")

    def row(name: str, perplexity: float, best: torch.Tensor) -> list[str]:
        ratios = (f"{perplexity / other:.4f}" for other in (full, exact))
        return [name, f"{perplexity:.2f}", *ratios, f"{(best == full_best).float().mean():.1%}"]

    print(f"{args.model or 'Transplant'} on {hardware_name()}, {len(full_best):,} tokens\n")
    print_table(
        ["", "Perplexity", "Over unquantized", "Over exact NF4", "Same best token as unquantized"],
        [row("Unquantized", full, full_best), row("Exact NF4", exact, exact_best), row("Our kernels", ours, ours_best)],
    )


if __name__ == "__main__":
    main()
