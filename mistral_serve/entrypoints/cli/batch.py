"""Answer each row of a table, or each document or picture in a folder.

After a kill or failed rows, run the same command again: it does only what is missing.
"""

import argparse
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from mistral_serve.entrypoints.cli import options, terminal
from mistral_serve.errors import InvalidRequest
from mistral_serve.settings import GENERATION, Settings

if TYPE_CHECKING:
    from mistral_serve.batch import Job
    from mistral_serve.batch.answerer import Answerer


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input",
        type=Path,
        metavar="INPUT",
        help="a folder or a document; a .xlsx, .csv, .txt, .jsonl or .parquet table with the columns `prompt` "
        "and maybe `image`, or `messages`; or a .jsonl file in OpenAI's Batch format",
    )
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="a .xlsx, .csv, .jsonl or .parquet file")
    options.add_reading_options(parser)
    options.add_request_options(parser)
    parser.add_argument("--confidence", action="store_true", help="with --json-schema, add how sure each value is")
    parser.add_argument(
        "--sources", action="store_true", help="with --json-schema, add where each value stands in the document"
    )
    parser.add_argument("--limit", type=int, metavar="N", help="only the first N rows")
    parser.add_argument("--ray", action="store_true", help="run on Ray: a local one, or the cluster at RAY_ADDRESS")
    parser.add_argument("--workers", type=int, metavar="N", help="with --ray, how many engines (default: one per GPU)")
    options.add_endpoint_options(parser)
    parser.add_argument(
        "--concurrency", type=int, metavar="N", help="with --endpoint, requests at a time (default: its own choice)"
    )
    options.add_settings(parser, GENERATION)


def run(args: argparse.Namespace) -> int:
    terminal.quiet_libraries()
    from mistral_serve import batch

    if args.workers is not None and (args.workers < 1 or not args.ray):
        raise InvalidRequest("--workers", "it must be 1 or more, and goes with --ray")
    if args.concurrency is not None and (args.concurrency < 1 or args.endpoint is None):
        raise InvalidRequest("--concurrency", "it must be 1 or more, and goes with --endpoint")
    if args.ray and args.endpoint is not None:
        raise InvalidRequest("--ray", "it starts engines of its own, so it cannot go with --endpoint")
    settings = options.read_settings(args)
    flags = {name: value for name, value in vars(args).items() if name in batch.Job.__annotations__}
    job = batch.Job(**flags, options=options.read_request_options(args, settings) | {"confidence": args.confidence})
    answerer = _answerer(args, job, settings)
    try:
        with redirect_stdout(sys.stderr):  # where Ray reports a worker's death
            summary = batch.run(job, settings, answerer)
    except KeyboardInterrupt:
        print("Stopped. The same command carries on from here.", file=sys.stderr)
        raise
    print(summary, file=sys.stderr)
    return 1 if summary.failed else 0


def _answerer(args: argparse.Namespace, job: "Job", settings: Settings) -> "Answerer":
    from mistral_serve.batch import Engine

    if address := options.read_endpoint(args, settings):
        from mistral_serve.batch.endpoint import Remote

        return Remote(address, job, settings, args.concurrency)
    if args.ray:
        options.require_extra("ray")
        from mistral_serve.batch.cluster import Cluster

        return Cluster(settings, args.workers)
    return Engine(settings)
