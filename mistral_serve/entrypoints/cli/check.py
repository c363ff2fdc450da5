"""Find out why a chat model talks nonsense.

Print the exact prompt for a sample conversation, and exit 1 if the model's chat template or stop tokens are unfit for
chat, if every picture would fail, or if the engine cannot serve it. It reads no weights, and needs no GPU.
"""

import argparse

from mistral_serve.entrypoints.cli.options import add_settings, read_settings
from mistral_serve.settings import SOURCE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, SOURCE)


def run(args: argparse.Namespace) -> None:
    from mistral_serve.chat.check import examine
    from mistral_serve.checkpoint.config import servable_config
    from mistral_serve.checkpoint.locate import find_checkpoint

    settings = read_settings(args)
    checkpoint = find_checkpoint(settings, weights=False)
    report = examine(checkpoint.folder, pictures=True)
    if checkpoint.base:
        print(f"This is a LoRA adapter, to be merged into the weights of {checkpoint.base.name}.\n")
    if report.token_ids:
        print(f"The prompt for a sample conversation:\n\n{report.prompt}\n")
        print(f"Its {len(report.token_ids)} token ids: {list(report.token_ids)}")
        print(f"Stop tokens: {', '.join(report.stop_tokens) or 'none'}\n", flush=True)
    for finding in report.findings:
        if not finding.unfit:
            print(f"warning: {finding.text}\n", flush=True)
    report.require_fit(checkpoint.name)
    servable_config(checkpoint, settings)
    print(f"{checkpoint.name} is fit for chat.")
