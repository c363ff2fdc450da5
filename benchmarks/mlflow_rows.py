"""The logged table model, as MLflow loads it: a table in one call beside the same rows one by one."""

import argparse
import os
import tempfile
import time
from typing import Any

import torch

from benchmarks.common import hardware_name
from mistral_serve import Settings, log_mlflow_model
from mistral_serve.entrypoints.mlflow.telemetry import turn_off_telemetry

SUBJECTS = ("a lighthouse", "a glacier", "a violin", "a harbour", "a desert", "a library", "a comet", "a bakery")
READERS = ("a child", "an engineer", "a tourist", "a painter")


def timed(model: Any, calls: list[list[dict[str, Any]]], params: dict[str, Any]) -> tuple[float, list[str]]:
    start = time.perf_counter()
    texts = [text for rows in calls for text in model.predict(rows, params=params)]
    return time.perf_counter() - start, texts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="demo")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=48)
    args = parser.parse_args()

    turn_off_telemetry()
    import mlflow

    torch.set_num_threads(1)
    os.environ["MISTRAL_SERVE_PREFIX_CACHE"] = "false"  # or whoever ran second would find the prompts computed
    questions = [
        f"Describe {SUBJECTS[index % len(SUBJECTS)]} to {READERS[index // len(SUBJECTS) % len(READERS)]}."
        for index in range(args.rows)
    ]
    rows = [{"messages": [{"role": "user", "content": question}]} for question in questions]
    params = {"max_tokens": args.max_tokens, "temperature": 0, "ignore_eos": True}

    with tempfile.TemporaryDirectory() as folder:
        mlflow.set_tracking_uri(f"sqlite:///{folder}/mlflow.db")
        mlflow.set_experiment(experiment_id=mlflow.create_experiment("benchmark", f"{folder}/artifacts"))
        model = mlflow.pyfunc.load_model(log_mlflow_model(Settings(model=args.model)))
        with model.unwrap_python_model().llm:
            model.predict(rows[:2], params={"max_tokens": 2})  # warm up
            alone, expected = timed(model, [[row] for row in rows], params)
            together, texts = timed(model, [rows], params)

    same = sum(text == other for text, other in zip(texts, expected, strict=True))
    print(f"{args.model}, {args.rows} text rows, {args.max_tokens} new tokens each, one thread of {hardware_name()}\n")
    print("| Calls | Rows/s | Ratio |\n|---|---:|---:|")
    for name, seconds in (("one for each row", alone), ("one for the table", together)):
        print(f"| {name} | {args.rows / seconds:.2f} | {alone / seconds:.1f} |")
    print(f"\n{same} of {args.rows} answers are the same both ways.")


if __name__ == "__main__":
    main()
