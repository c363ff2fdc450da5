"""`mistral-serve batch`: from a table or a folder of images to a table."""

import argparse
import sys
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

from mistral_serve.entrypoints.cli import options, terminal
from mistral_serve.errors import InvalidRequest
from mistral_serve.settings import GENERATION


def add_parser(commands: Any) -> None:
    parser = commands.add_parser(
        "batch",
        help="answer each row of a table, or each image in a folder",
        description="Answer each row of a table, or each image in a folder. After a kill or failed rows, run the same "
        "command again: it does only what is missing.",
    )
    parser.add_argument(
        "input",
        type=Path,
        metavar="INPUT",
        help="a .jsonl, .csv or .parquet file with the columns `prompt` and maybe `image`, or `messages`; or a folder",
    )
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="a .jsonl, .csv or .parquet file")
    parser.add_argument("--prompt", metavar="TEXT", help="one prompt for all rows; {name} is filled from that column")
    options.add_request_options(parser)
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N rows")
    parser.add_argument("--ray", action="store_true", help="run on Ray: a local one, or the cluster at RAY_ADDRESS")
    parser.add_argument("--workers", type=int, metavar="N", help="with --ray, how many engines (default: one per GPU)")
    options.add_settings(parser, GENERATION)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    terminal.quiet_libraries()
    from mistral_serve.entrypoints import batch

    if args.workers is not None and (args.workers < 1 or not args.ray):
        raise InvalidRequest("--workers", "it must be 1 or more, and goes with --ray")
    settings = options.read_settings(args)
    request_options = options.read_request_options(args, settings)
    job = batch.Job(args.input, args.output, args.prompt, args.system, request_options, args.limit)
    try:
        if args.ray:
            options.require_extra("ray")
            from mistral_serve.entrypoints.batch.cluster import ray_engines

            with redirect_stdout(sys.stderr):  # where Ray reports a worker's death
                summary = batch.run(job, settings, partial(ray_engines, workers=args.workers))
        else:
            summary = batch.run(job, settings)
    except KeyboardInterrupt:
        print("Stopped. The same command carries on from here.", file=sys.stderr)
        raise
    print(summary, file=sys.stderr)
    return 1 if summary.failed else 0
