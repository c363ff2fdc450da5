"""Score a batch job's OUTPUT against known answers, or compare two.

It loads no model. A workbook that you have corrected serves as the truth.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="what `batch` wrote")
    parser.add_argument("other", type=Path, nargs="?", metavar="OUTPUT2", help="another, to compare it with")
    parser.add_argument("--truth", type=Path, required=True, metavar="FILE", help="a table of the right values")
    parser.add_argument("--key", metavar="COLUMN", help="the column that names a row (default: the first)")
    parser.add_argument(
        "--accuracy", type=float, default=0.95, metavar="SHARE", help="wanted of the unchecked cells (default: 0.95)"
    )
    parser.add_argument("--locale", metavar="NAME", help="how the truth writes 1.234 and 01/02/2024, such as de")
    parser.add_argument("--skip-empty", action="store_true", help="an empty cell of the truth is unknown, and not null")
    parser.add_argument("--sheet", metavar="NAME", help="of the truth, if it is a workbook")
    parser.add_argument("--encoding", metavar="NAME", help="of the truth, such as cp1252 (default: UTF-8 or UTF-16)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")


def run(args: argparse.Namespace) -> None:
    from mistral_serve.batch.cells import as_json
    from mistral_serve.batch.scoring.evaluate import evaluate
    from mistral_serve.batch.scoring.report import in_words

    options = {name: getattr(args, name) for name in ("key", "accuracy", "locale", "skip_empty", "sheet", "encoding")}
    figures = evaluate([args.output, *filter(None, [args.other])], args.truth, **options)
    print(as_json(figures) if args.json else "\n".join(in_words(figures)))
