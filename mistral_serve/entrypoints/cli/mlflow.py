"""Log the model to MLflow, and serve it on Databricks."""

import argparse
import contextlib
import re
import sys
from datetime import timedelta

from mistral_serve.entrypoints.cli.options import add_settings, read_settings, require_extra
from mistral_serve.entrypoints.mlflow import log_mlflow_model
from mistral_serve.entrypoints.mlflow.names import check_endpoint_name, split_model_uri
from mistral_serve.errors import SetupError
from mistral_serve.settings import WEIGHTS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    steps = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    log = steps.add_parser(
        "log",
        help="log and register the model, and print its URI",
        description="Log the model and print its URI. This needs no GPU. MLflow's own variables say where to: "
        "MLFLOW_TRACKING_URI, MLFLOW_EXPERIMENT_NAME, and MLFLOW_REGISTRY_URI (databricks-uc for Unity Catalog).",
    )
    log.add_argument("--chat", action="store_true", help="log the llm/v1/chat variant in place of the table model")
    log.add_argument("--no-weights", action="store_true", help="store only the hub id and revision")
    log.add_argument("--register", metavar="NAME", help="register it; in Unity Catalog as catalog.schema.model")
    log.add_argument("--entrypoint", action="store_true", help="with --chat: have Databricks run our own server")
    add_settings(log, WEIGHTS)
    log.set_defaults(run=run_log)

    deploy = steps.add_parser(
        "deploy",
        help="create or update a Databricks serving endpoint",
        description="Serve a model from Unity Catalog, wait until it is ready, and print the calls that query it. "
        "An existing endpoint keeps the settings that you leave out. "
        "It logs in as the Databricks SDK does, such as by DATABRICKS_HOST and DATABRICKS_TOKEN.",
    )
    deploy.add_argument("uri", metavar="MODEL_URI", help="as `log` printed it: models:/catalog.schema.model/1")
    deploy.add_argument("--endpoint", metavar="NAME", help="default: the last part of the model's name")
    deploy.add_argument("--replace", action="store_true", help="take the place of another model on that endpoint")
    deploy.add_argument(
        "--workload-type", type=str.upper, metavar="TYPE", help="default: GPU_LARGE on Azure, GPU_MEDIUM elsewhere"
    )
    deploy.add_argument("--workload-size", type=_size, metavar="SIZE", help="Small (the default), Medium or Large")
    deploy.add_argument("--scale-to-zero", action=argparse.BooleanOptionalAction, help="stop when idle (the default)")
    deploy.add_argument(
        "--env",
        action="append",
        default=[],
        type=_variable,
        metavar="NAME=VALUE",
        help="a variable for the endpoint; NAME= removes one",
    )
    deploy.add_argument("--timeout", default="90", type=_minutes, metavar="MINUTES", help="default: 90")
    deploy.set_defaults(run=run_deploy)


def run_log(args: argparse.Namespace) -> None:
    options = {"chat": args.chat, "weights": not args.no_weights, "entrypoint": args.entrypoint}
    with contextlib.redirect_stdout(sys.stderr):  # stdout has the URI alone, for $(...)
        uri = log_mlflow_model(read_settings(args), register=args.register, **options)
    print(uri)


def run_deploy(args: argparse.Namespace) -> None:
    model, version = split_model_uri(args.uri)
    endpoint = model.rpartition(".")[2] if args.endpoint is None else args.endpoint
    check_endpoint_name(endpoint)
    require_extra("mlflow")
    from mistral_serve.entrypoints.mlflow.deploy import deploy

    for name, value in args.env:
        # Whoever may view the endpoint can read its plain variables.
        if name.upper().endswith(("_TOKEN", "_KEY")) and not re.fullmatch(r"(\{\{secrets/[^/]+/[^/]+\}\})?", value):
            raise SetupError(f"keep {name} in a Databricks secret, and give --env '{name}={{{{secrets/SCOPE/KEY}}}}'")
    given = {"entity_name": model, "entity_version": version, "scale_to_zero_enabled": args.scale_to_zero}
    given |= {"workload_type": args.workload_type, "workload_size": args.workload_size}
    given = {name: value for name, value in given.items() if value not in (None, "")}  # the endpoint keeps the rest
    print(deploy(endpoint, given | {"environment_vars": dict(args.env)}, args.timeout, replace=args.replace))


def _size(text: str) -> str:
    """A workspace may have sizes of its own, which go as they are typed."""
    return text.capitalize() if text.lower() in ("small", "medium", "large") else text


def _variable(text: str) -> tuple[str, str]:
    if not re.match(r"[A-Za-z_][A-Za-z0-9_]*=", text):
        raise argparse.ArgumentTypeError("must be NAME=VALUE")  # without the text, which may be a secret
    name, _, value = text.partition("=")
    return name, value


def _minutes(text: str) -> timedelta:
    with contextlib.suppress(ValueError, OverflowError):
        if float(text) > 0:
            return timedelta(minutes=float(text))
    raise argparse.ArgumentTypeError("must be a number of minutes above 0")
