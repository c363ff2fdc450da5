"""Work out what fits on a GPU.

Print the memory of the weights and the KV cache, the context, and how many callers fit at once. It needs the model's
config only: no weights, no GPU. It exits 1 if the model does not fit.
"""

import argparse
import re
from typing import TYPE_CHECKING

from mistral_serve.entrypoints.cli.options import add_settings, read_settings
from mistral_serve.errors import InvalidRequest, SetupError
from mistral_serve.runtime.cards import CARDS, OTHER_NAMES
from mistral_serve.settings import WEIGHTS

if TYPE_CHECKING:
    from mistral_serve.checkpoint.budget import Budget

SIZING = ("kv_cache_tokens", "max_batch_size", "expand_weights")
GPU_CHOICES = f"{', '.join(CARDS)}, a size such as 31.3GiB, or all"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", type=_gpu, metavar="CARD", help=f"{GPU_CHOICES} (default: this machine's device)")
    tokens_help = "a caller's prompt and answer together (default: %(default)s)"
    parser.add_argument("--tokens", type=int, default=4096, metavar="N", help=tokens_help)
    add_settings(parser, (*WEIGHTS, *SIZING))


def run(args: argparse.Namespace) -> None:
    # These import torch.
    from mistral_serve.checkpoint.budget import Budget
    from mistral_serve.checkpoint.config import config_of
    from mistral_serve.quant import held_format

    if args.tokens < 1:
        raise InvalidRequest("--tokens", "must be at least 1")
    settings = read_settings(args)
    config = config_of(settings)
    if args.gpu == "all":
        print(_table({card: Budget.of_card(gib, config, settings) for card, gib in CARDS.items()}, args.tokens))
        return
    if args.gpu:
        gib = CARDS.get(args.gpu) or float(args.gpu.removesuffix("GiB"))
        device, budget = f"one {args.gpu} card", Budget.of_card(gib, config, settings)
    else:
        budget = Budget.here(config, settings)
        device = "this machine's GPU" if budget.on_gpu else "this machine's CPU"
        if not budget.on_gpu and "model" not in settings.model_fields_set:
            raise SetupError("There is no GPU here, and the default model needs one. Try --gpu A100, or --gpu all.")

    if budget.shortfall:
        fitting = budget.cards_that_fit(CARDS)
        advice = f"It fits on: {', '.join(fitting)}." if fitting else "It fits on none of the cards known by name."
        raise SetupError(f"{settings.model} does not fit on {device}: {budget.shortfall}. {advice}")
    print(f"{settings.model} on {device}, with {_size(budget.free)} free\n")
    print(_report(budget, args.tokens))
    if args.gpu == "T4":
        print("\nOn a T4 the matmuls are bitsandbytes' and attention is torch's, in float16. Ours need a newer card.")
        if held_format(config, settings.quantization).name == "int4":
            print("int4 weights are expanded at each step there, unless copies fit, so NF4 is much faster.")


def _report(budget: "Budget", tokens: int) -> str:
    callers = budget.callers(tokens)
    cache = _size(budget.cache_tokens * budget.token_bytes)
    limit = ""
    if callers == budget.settings.max_batch_size:
        limit = " (the limit is --max-batch-size)"
    elif callers == 0:
        limit = " (that is more than the context)"
    report = (
        f"Weights  {_size(budget.weight_bytes)}\n"
        f"Cache    {cache}, which is {budget.cache_tokens:,} tokens of {budget.token_bytes / 1024:g} KiB\n"
        f"Context  {budget.context:,} tokens\n"
        f"Callers  {callers} at once, of {tokens:,} tokens each{limit}"
    )
    least = budget.with_most_copies()
    if least.cache_tokens < budget.cache_tokens:
        report += (
            f"\n\nIf our matmul cannot run, expanded copies of the weights take up to {_size(least.copy_bytes)}."
            f"\nThat leaves {least.cache_tokens:,} tokens and {least.callers(tokens)} callers. "
            "--no-expand-weights keeps it all for the cache."
        )
    return report


def _table(budgets: dict[str, "Budget"], tokens: int) -> str:
    rows = [["Card", "Free", "Weights", "Cache tokens", "Context", f"Callers of {tokens:,} tokens"]]
    for card, most in budgets.items():
        held = ["does not fit", "", ""]
        if not most.shortfall:
            least = most.with_most_copies()
            cache = _span(least.cache_tokens, most.cache_tokens)
            held = [cache, f"{most.context:,}", _span(least.callers(tokens), most.callers(tokens))]
        rows.append([card, _size(most.free), _size(most.weight_bytes), *held])

    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def _span(least: int, most: int) -> str:
    return f"{most:,}" if least == most else f"{least:,} to {most:,}"


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def _gpu(text: str) -> str:
    """`all`, a name in CARDS, or a size."""
    typed = re.sub("[ _-]", "", text.upper())
    for name in ("all", *CARDS, *OTHER_NAMES):
        if typed == name.upper().replace("-", ""):
            return OTHER_NAMES.get(name, name)
    # Not GB: a card that is sold as 24 GB may have 22 GiB, and that difference is half of its cache.
    if size := re.fullmatch(r"(\d{1,4}(?:\.\d+)?) ?GIB", text.upper()):
        return f"{size[1]}GiB"
    raise argparse.ArgumentTypeError(f"choose one of {GPU_CHOICES}")
