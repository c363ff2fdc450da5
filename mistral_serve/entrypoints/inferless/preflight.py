"""Mistakes that the platform would report only minutes into a build. The checks are those that loading makes."""

import os
from pathlib import PurePosixPath

from mistral_serve.checkpoint.hub import HubModel
from mistral_serve.checkpoint.locate import find_checkpoint, require_weights
from mistral_serve.entrypoints.inferless.deployment import GPUS, Deployment
from mistral_serve.errors import SetupError
from mistral_serve.runtime.cards import CARDS
from mistral_serve.schemas.model_config import ModelConfig
from mistral_serve.settings import DEFAULT_MODEL


def check_offline(deployment: Deployment) -> None:
    from mistral_serve.checkpoint.config import DEFAULT_MODEL_CONFIG, parse_config

    model = deployment.settings.model
    is_folder = model.startswith(("/", ".", "~")) or (model != "demo" and os.path.isdir(model))
    if model == DEFAULT_MODEL:
        _require_room(deployment, parse_config(DEFAULT_MODEL_CONFIG))
    elif is_folder and not _is_on_volume(deployment):
        raise SetupError(
            f"model: {model} is a folder on this machine, and only code is uploaded. "
            "Name a hub model, or with --volume NAME a folder under /var/nfs-mount/NAME."
        )


def check_hub(deployment: Deployment) -> None:
    """The container will be able to download the model, the engine serves it, it fits the GPU, and it can chat."""
    from mistral_serve.chat.check import require_fit_for_chat
    from mistral_serve.checkpoint.config import servable_config

    if _is_on_volume(deployment):
        return
    model = HubModel.of(deployment.settings)
    _require_access(deployment, model)
    checkpoint = find_checkpoint(deployment.settings, weights=False)
    weights = checkpoint.base or checkpoint
    if weights.revision is None:
        raise SetupError(
            f"model: the base of {checkpoint.name} is the folder {weights.name}, and only code is uploaded. "
            "Name a hub model as base_model_name_or_path in its adapter_config.json."
        )
    if weights.name != checkpoint.name:  # a public adapter may have a gated base
        _require_access(deployment, HubModel(weights.name, weights.revision, model.token))

    _require_room(deployment, servable_config(checkpoint, deployment.settings))
    require_fit_for_chat(checkpoint.folder, checkpoint.name)
    require_weights(weights)


def _require_access(deployment: Deployment, model: HubModel) -> None:
    """The hub must let the container in."""
    from huggingface_hub import HfApi

    hub = HfApi(token=model.token)
    with model.explaining_errors():
        info = hub.model_info(model.name, revision=model.revision, timeout=30)
        needs_token = info.gated or info.private
        if needs_token:
            hub.auth_check(model.name)  # anyone may see a gated model's page, but not its files

    if needs_token and not deployment.secret:
        raise SetupError(
            f"{model.name} needs a Hugging Face token, and yours is never sent. In the Inferless console, create a "
            "secret that holds it under the key HF_TOKEN, and pass that secret's name as --secret NAME."
        )


def _require_room(deployment: Deployment, config: ModelConfig) -> None:
    from mistral_serve.checkpoint.budget import Budget

    budget = Budget.of_card(CARDS[deployment.gpu], config, deployment.settings)
    if shortfall := budget.shortfall:
        model, fitting = deployment.settings.model, budget.cards_that_fit(GPUS)
        advice = f"Choose {' or '.join(fitting)}." if fitting else "No GPU of the platform has that much."
        raise SetupError(f"--gpu: {model} does not fit on the {deployment.gpu}: {shortfall}. {advice}")


def _is_on_volume(deployment: Deployment) -> bool:
    return bool(deployment.mount and PurePosixPath(deployment.settings.model).is_relative_to(deployment.mount))
