"""Create a deployment from a clean copy of the app, or update the one that an earlier run created."""

import hashlib
import os
import shlex
import tempfile
from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ValidationError

from mistral_serve.entrypoints.inferless.app_copy import write_copy, write_files
from mistral_serve.entrypoints.inferless.client import Client
from mistral_serve.entrypoints.inferless.deployment import APP_FOLDER, RUNTIME_FILE, Deployment, read_app_config
from mistral_serve.entrypoints.inferless.preflight import check_hub, check_offline
from mistral_serve.errors import SetupError
from mistral_serve.settings import DEFAULT_MODEL

FORMAT_VERSION = 1
PLATFORM_DEFAULTS = {"--min-replica": "0", "--inference-timeout": "180"}


class _Versioned(BaseModel):
    format_version: int = FORMAT_VERSION


class Record(_Versioned):
    """What the platform was last sent under one name. It is kept with the user's state, far from any repository."""

    model_import_id: str
    options: list[str]
    variables: list[str]
    runtime_sha256: str

    @classmethod
    def of(cls, deployment: Deployment, model_import_id: str) -> "Record":
        return cls(
            model_import_id=model_import_id,
            options=deployment.options(),
            variables=list(deployment.variables),
            runtime_sha256=hashlib.sha256((APP_FOLDER / RUNTIME_FILE).read_bytes()).hexdigest(),
        )

    @property
    def region(self) -> str | None:
        return self.options[self.options.index("--region") + 1] if "--region" in self.options else None

    def setting(self, name: str) -> str | None:
        start = f"MISTRAL_SERVE_{name.upper()}="
        return next((word.removeprefix(start) for word in self.options if word.startswith(start)), None)

    @staticmethod
    def path(name: str) -> Path:
        state = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        return state / "mistral-serve" / "deployments" / f"{name}.json"

    @classmethod
    def load(cls, name: str) -> "Record | None":
        path = cls.path(name)
        try:
            content = path.read_bytes()
            version = _Versioned.model_validate_json(content).format_version
            if version > FORMAT_VERSION:
                raise SetupError(f"{path} has format version {version}; upgrade mistral-serve to read it")
            return cls.model_validate_json(content)
        except FileNotFoundError:
            return None
        except (OSError, ValidationError):
            raise SetupError(f"{path} cannot be read; delete it to make a new deployment") from None

    def save(self, name: str) -> None:
        path = self.path(name)
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.with_suffix(".tmp").write_text(self.model_dump_json(indent=2))
            path.with_suffix(".tmp").replace(path)
        except OSError as error:
            raise SetupError(f"Inferless accepted {self.model_import_id}, but that id was not saved: {error}") from None


def describe(deployment: Deployment) -> str:
    """What `deploy` would send. This calls neither the platform nor the hub."""
    check_offline(deployment)
    record = _earlier_record(deployment)
    import_id = record.model_import_id if record else None
    sizes = {path: len(content) for path, content in deployment.app_files(import_id).items()}
    if record:
        options = _in_its_region(deployment, record).options()
        action = f"update {deployment.name} ({record.model_import_id}) to:\n  {shlex.join(options)}"
    else:
        action = f"create {deployment.name} with:\n  inferless {shlex.join(_create_command(deployment))}"
    listing = "\n".join(f"{size:>9,}  {path}" for path, size in sizes.items())
    return f"{listing}\nWould upload these {len(sizes)} files ({sum(sizes.values()):,} bytes), and {action}"


def hand_over(deployment: Deployment, folder: Path) -> str:
    """Write the copy, and say which of the CLI's own commands sends it. This too calls no service."""
    check_offline(deployment)
    if write_copy(deployment, folder):
        purpose = "To update its deployment's code, but not its options, take the ID from `inferless model list`"
        command = ["model", "rebuild", "--local", "--runtime-path", RUNTIME_FILE, "--model-id", "ID"]
    else:
        purpose, command = "To deploy it", _create_command(deployment)
    place = shlex.quote(str(folder.absolute()))
    return f"The copy is written, and nothing was sent. {purpose}:\n  cd {place} && inferless {shlex.join(command)}"


def deploy(deployment: Deployment) -> str:
    """Returns the import's id once the platform has accepted the upload. The build goes on there."""
    check_offline(deployment)
    record = _earlier_record(deployment)
    check_hub(deployment)
    with tempfile.TemporaryDirectory(prefix="mistral-serve-") as scratch:
        folder = Path(scratch)
        write_files(folder, deployment.app_files(record.model_import_id if record else None))
        client = Client(folder)
        model_id = client.models().get(deployment.name)
        if record and model_id:
            _update(client, _in_its_region(deployment, record), record, model_id)
            return record.model_import_id

        # Given an earlier id, the CLI goes on only if that import failed. A new id is its one sure sign of success.
        client.run(*_create_command(deployment))
        model_import_id = read_app_config(folder).get("model_import_id")
        if record and model_import_id == record.model_import_id:
            raise SetupError(
                f"The deploy failed; the CLI's own words are above. The last {deployment.name} is not among this "
                "workspace's models. If it is still being built, wait for it. If it was deleted, or you want another, "
                f"remove {Record.path(deployment.name)}."
            )
        if not model_import_id:
            raise SetupError("The deploy failed; the CLI's own words are above.")
        Record.of(deployment, model_import_id).save(deployment.name)
        return model_import_id


def _earlier_record(deployment: Deployment) -> Record | None:
    """An update puts what it is not given back to the default. That must not swap the model by an oversight."""
    record, settings = Record.load(deployment.name), deployment.settings
    if record:
        model, revision = record.setting("model"), record.setting("revision")
        if model and "model" not in settings.model_fields_set:
            raise SetupError(f"{deployment.name} serves {model}; give that as --model again, or name another")
        if revision and not settings.revision and settings.model == (model or DEFAULT_MODEL):
            raise SetupError(f"{deployment.name} is at {revision}; give that as --revision again, or name another")
    return record


def _create_command(deployment: Deployment) -> list[str]:
    return ["deploy", "--runtime", RUNTIME_FILE, *deployment.options()]


def _in_its_region(deployment: Deployment, record: Record) -> Deployment:
    if deployment.region not in (None, record.region):
        raise SetupError(
            f"--region: {deployment.name} was made in {record.region or 'the default region'}, and Inferless cannot "
            "move it. Leave --region out, or make another deployment with --name."
        )
    return replace(deployment, region=record.region)


def _update(client: Client, deployment: Deployment, old: Record, model_id: str) -> None:
    """`rebuild` sends only code and pins, so changed options take a `patch` first."""
    new = Record.of(deployment, old.model_import_id)
    if new.options != old.options:
        # A patch cannot remove a variable, but our settings take an empty one as unset.
        cleared = [word for name in old.variables if name not in new.variables for word in ("--env", f"{name}=")]
        # A patch keeps what it is not sent, and a replica that is no longer asked for must not stay running.
        for flag, default in PLATFORM_DEFAULTS.items():
            if flag in old.options and flag not in new.options:
                cleared += [flag, default]
        output = client.run("model", "patch", "--model-id", model_id, *deployment.options(patch=True), *cleared)
        if "Model Configuration Updated" not in output:
            raise SetupError(f"The options of {deployment.name} could not be changed; the CLI's own words are above.")
        new.model_copy(update={"runtime_sha256": old.runtime_sha256}).save(deployment.name)

    runtime = ["--runtime-path", RUNTIME_FILE] if new.runtime_sha256 != old.runtime_sha256 else []
    if "Model rebuilt successfully" not in client.run("model", "rebuild", "--model-id", model_id, "--local", *runtime):
        raise SetupError(
            f"The update of {deployment.name} failed, and the CLI often does not say why. "
            f"See: inferless log -i {old.model_import_id}"
        )
    new.save(deployment.name)
