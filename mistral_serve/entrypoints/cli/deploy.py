"""Put the model behind an HTTPS API on Inferless.

Check the login, the Hugging Face token, the model and the GPU, then deploy a clean copy of the app to Inferless. A
second run updates the same deployment. The settings go with it, except for the token.
"""

import argparse
from dataclasses import fields
from pathlib import Path

from mistral_serve.entrypoints.cli.options import add_settings, read_settings
from mistral_serve.entrypoints.inferless.deploy import deploy, describe, hand_over
from mistral_serve.entrypoints.inferless.deployment import FORWARDED_SETTINGS, GPUS, Deployment, default_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpu", type=str.upper, choices=GPUS, default="A100", help="default: A100")
    parser.add_argument("--secret", metavar="NAME", help="the Inferless secret that holds HF_TOKEN")
    parser.add_argument(
        "--volume", metavar="NAME", help="an Inferless volume, to keep the 4-bit weights between starts"
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="answer up to N requests together on a replica")
    parser.add_argument("--max-replicas", type=int, default=1, metavar="N", help="default: 1")
    parser.add_argument("--min-replicas", type=int, metavar="N", help="replicas that run even when idle (default: 0)")
    parser.add_argument("--timeout", type=int, metavar="SECONDS", help="the time that a call may take (default: 180)")
    parser.add_argument("--region", metavar="NAME", help="from `inferless region list` (default: the GPU's first)")
    parser.add_argument("--name", help="the deployment's name (default: the one in inferless.yaml)")
    instead = parser.add_mutually_exclusive_group()
    instead.add_argument("--dry-run", action="store_true", help="list what would be sent, and call no service")
    instead.add_argument("--copy-to", type=Path, metavar="FOLDER", help="only write the copy, for Inferless's own CLI")
    add_settings(parser, ("hf_token", *FORWARDED_SETTINGS))


def run(args: argparse.Namespace) -> None:
    flags = {field.name: getattr(args, field.name) for field in fields(Deployment) if field.name in args}
    flags["name"] = default_name() if args.name is None else args.name
    deployment = Deployment(settings=read_settings(args), **flags)
    if args.dry_run:
        print(describe(deployment))
    elif args.copy_to:
        print(hand_over(deployment, args.copy_to))
    else:
        model_import_id = deploy(deployment)
        print(f"Inferless is building {deployment.name}, with the model {deployment.settings.model}.")
        print(f"Follow it with: inferless log -i {model_import_id} --tail")
