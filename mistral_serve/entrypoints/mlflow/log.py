"""Log a model from code: our package, the weights or their name, a signature and exact requirements."""

import logging
import shlex
import tempfile
import warnings
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mistral_serve.checkpoint.locate import Checkpoint, find_checkpoint, require_weights
from mistral_serve.entrypoints.mlflow import stored
from mistral_serve.entrypoints.mlflow.names import check_model_name
from mistral_serve.entrypoints.mlflow.telemetry import turn_off_telemetry
from mistral_serve.errors import SetupError
from mistral_serve.settings import WEIGHTS, Settings

log = logging.getLogger(__name__)

PACKAGE = Path(__file__).parents[2]
# MLflow runs this file to load the model. It takes the place of a pickle.
LOADER = """\
from mlflow.models import set_model

from mistral_serve.entrypoints.mlflow.models import {0}

set_model({0}())
"""


def log_mlflow_model(
    settings: Settings | None = None,
    *,
    chat: bool = False,
    weights: bool = True,
    register: str | None = None,
    entrypoint: bool = False,
) -> str:
    """Log the model to MLflow's current experiment, and return its URI. This needs no GPU.

    `chat` logs the llm/v1/chat variant in place of the table model. Without `weights`, only the hub id and revision
    are stored. `register` is a name to register it under. `entrypoint` has Databricks run our server, not MLflow's.
    """
    settings = settings or Settings.parse({})
    if find_spec("mlflow") is None:
        raise SetupError("this needs the `mlflow` extra; in a clone, install it with: pip install '.[mlflow]'")
    turn_off_telemetry()
    import mlflow

    if entrypoint and not chat:
        raise SetupError("Databricks runs an entrypoint only for a chat model; add --chat")
    registration = None if register is None else _registration(register, entrypoint)
    checkpoint = _fit_checkpoint(settings, weights)
    if local := sorted(settings.model_fields_set - set(WEIGHTS)):
        log.info("Not stored, so set them where the model is served: %s", ", ".join(local))

    # OSError is also what the Databricks SDK and the disk raise.
    try:
        uri = _log(checkpoint, settings, chat, weights, entrypoint)
    except (mlflow.MlflowException, OSError) as error:
        raise SetupError(f"MLflow could not log the model: {error}") from error
    if registration is None:
        return uri
    try:
        version = mlflow.register_model(uri, **registration)
    except (mlflow.MlflowException, OSError) as error:
        raise SetupError(f"the model is logged as {uri}, but could not be registered as {register}: {error}") from error
    return f"models:/{version.name}/{version.version}"


def pinned_requirements() -> list[str]:
    """Our dependencies at the versions installed here. The package travels as code, and MLflow pins itself."""
    from packaging.requirements import Requirement
    from packaging.version import Version

    pins = []
    try:
        for requirement in map(Requirement, [*(metadata.requires("mistral-serve") or []), "pandas"]):
            if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
                extras = f"[{','.join(sorted(requirement.extras))}]" if requirement.extras else ""
                # `public` drops a label such as +cpu, which names this machine's build and is not on PyPI.
                pins.append(f"{requirement.name}{extras}=={Version(metadata.version(requirement.name)).public}")
    except metadata.PackageNotFoundError as error:
        raise SetupError(f"{error.name} is not installed, so its version cannot be pinned; pip install it") from None
    return pins


def _registration(name: str, entrypoint: bool) -> dict[str, Any]:
    """The arguments for `register_model`. What it would refuse after the weights are quantized is refused now."""
    import mlflow
    from mlflow.utils import databricks_utils

    registry = mlflow.get_registry_uri()
    check_model_name(name, unity_catalog=registry.startswith(("databricks-uc", "uc:")))
    if not registry.startswith("databricks-uc"):
        return {"name": name}
    if entrypoint and not databricks_utils.is_in_databricks_serverless_runtime():
        raise SetupError("Unity Catalog takes a model with an entrypoint only from a serverless Databricks notebook")
    try:
        databricks_utils.get_databricks_host_creds(registry)
    except mlflow.MlflowException as error:
        raise SetupError(f"no Databricks login; set DATABRICKS_HOST and DATABRICKS_TOKEN ({error})") from error
    # Unity Catalog stores names in lower case, but MLflow uploads the files under the name as it is given.
    return {"name": name.lower(), "env_pack": "databricks_model_serving" if entrypoint else None}


def _fit_checkpoint(settings: Settings, weights: bool) -> Checkpoint:
    """All that loading will judge from the small files, so that a broken model never reaches an endpoint."""
    from mistral_serve.chat.check import require_fit_for_chat
    from mistral_serve.checkpoint.config import servable_config

    checkpoint = find_checkpoint(settings, weights=False)
    require_fit_for_chat(checkpoint.folder, checkpoint.name)
    servable_config(checkpoint, settings)
    for source in (checkpoint, checkpoint.base):
        if not weights and source and source.revision is None:
            raise SetupError(f"an endpoint cannot read the folder {source.name}; log its weights too, or name a hub id")
    if not weights:  # so nothing here will read them
        require_weights(checkpoint.base or checkpoint)
    return checkpoint


def _log(checkpoint: Checkpoint, settings: Settings, chat: bool, weights: bool, entrypoint: bool) -> str:
    import mlflow

    # Made first, so that a wrong tracking server or experiment shows before the weights are downloaded and quantized.
    model = mlflow.initialize_logged_model("mistral-serve-chat" if chat else "mistral-serve-table")
    try:
        with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
            # MLflow would run an example to check it, and so need a GPU.
            warnings.filterwarnings("ignore", ".*An input example was not provided")
            contents = _contents(checkpoint, settings, Path(scratch), chat, weights, entrypoint)
            return mlflow.pyfunc.log_model(model_id=model.model_id, **contents).model_uri
    except BaseException:
        mlflow.finalize_logged_model(model.model_id, "FAILED")
        raise


def _contents(
    checkpoint: Checkpoint, settings: Settings, scratch: Path, chat: bool, weights: bool, entrypoint: bool
) -> dict[str, Any]:
    from mistral_serve.checkpoint.prepared.write import prepare
    from mistral_serve.entrypoints.mlflow.models import ChatModel, TableModel

    model = ChatModel if chat else TableModel
    config = stored.describe(checkpoint, settings)
    (scratch / "model.py").write_text(LOADER.format(model.__name__))
    requirements = pinned_requirements()
    artifacts = {}
    about = {"task": "llm/v1/chat"} if chat else {}
    if weights:
        artifacts[stored.WEIGHTS] = str(prepare(settings, scratch / stored.WEIGHTS))
    if entrypoint:
        # Databricks runs the command in the artifacts' folder, where `python -m` finds this second copy of the package.
        artifacts[PACKAGE.name] = str(PACKAGE)
        pinned = stored.pinned_settings(config, f"./{stored.WEIGHTS}" if weights else None)
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in pinned.items()]
        about["entrypoint"] = shlex.join(
            ["python", "-m", PACKAGE.name, "serve", "--host=0.0.0.0", "--port=8080", "--behind-gateway", *flags]
        )
    return {
        "python_model": str(scratch / "model.py"),
        "code_paths": [str(PACKAGE)],
        "artifacts": artifacts,
        "model_config": config,
        "signature": model.signature(),
        "pip_requirements": requirements,
        "metadata": about,
    }
