"""What is sent to Inferless: the options of a deployment, and a clean copy of the app."""

import re
from dataclasses import dataclass
from pathlib import Path

import yaml

import mistral_serve
from mistral_serve.errors import InvalidRequest
from mistral_serve.settings import GENERATION, Settings

APP_FILE, CONFIG_FILE, RUNTIME_FILE = "app.py", "inferless.yaml", "inferless-runtime-config.yaml"
PACKAGE = Path(mistral_serve.__file__).parent
# A wheel carries the app's files inside the package. In a clone they lie beside it.
APP_FOLDER = PACKAGE / "_deployment" if (PACKAGE / "_deployment").is_dir() else PACKAGE.parent

# The token goes in a secret instead. The other two describe this machine, not the container.
FORWARDED_SETTINGS = tuple(name for name in GENERATION if name not in ("hf_token", "device", "prepared_dir"))

GPUS = ("T4", "A10", "A100")
LONGEST_TIMEOUT = 7200  # seconds
LARGEST_BATCH = 100  # the most requests that the platform hands a replica at once

BATCH_WINDOW_MS = 100  # what a lone request loses while the platform waits for others
BATCHING = """

@inferless.config
class Config(BaseModel):
    is_batched_input: bool = True
    batch_size: int = {size}
    batch_window: int = {window}
"""


@dataclass(frozen=True)
class Deployment:
    settings: Settings
    name: str
    gpu: str
    batch_size: int | None
    max_replicas: int
    secret: str | None
    volume: str | None
    # Left out, these are the platform's to choose, and an update keeps what was set in its console.
    min_replicas: int | None = None
    timeout: int | None = None  # seconds
    region: str | None = None

    def __post_init__(self) -> None:
        # Each of the two becomes part of a path. The length is the platform's limit on a model's name.
        for flag, name in (("--name", self.name), ("--volume", self.volume)):
            if name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_-]{0,31}", name):
                raise InvalidRequest(flag, "must be 1 to 32 letters, digits, - and _, and start with a letter or digit")
        if self.batch_size is not None and not 1 <= self.batch_size <= LARGEST_BATCH:
            raise InvalidRequest("--batch-size", f"must be from 1 to {LARGEST_BATCH}, the most that Inferless allows")
        if self.max_replicas < 1:
            raise InvalidRequest("--max-replicas", "must be at least 1")
        if not 0 <= (self.min_replicas or 0) <= self.max_replicas:
            raise InvalidRequest("--min-replicas", f"must be from 0 to --max-replicas, which is {self.max_replicas}")
        if self.timeout is not None and not 1 <= self.timeout <= LONGEST_TIMEOUT:
            raise InvalidRequest("--timeout", f"must be from 1 to {LONGEST_TIMEOUT} seconds")

    @property
    def mount(self) -> str | None:
        return self.volume and f"/var/nfs-mount/{self.volume}"

    @property
    def variables(self) -> dict[str, str]:
        """The container's environment: the settings that were chosen here, and where to keep prepared weights."""
        chosen = self.settings.model_dump(include=set(FORWARDED_SETTINGS), exclude_unset=True, exclude_none=True)
        if self.mount:
            chosen["prepared_dir"] = f"{self.mount}/prepared"
        return {f"MISTRAL_SERVE_{name.upper()}": str(value) for name, value in chosen.items()}

    def options(self, *, patch: bool = False) -> list[str]:
        """The flags of `inferless deploy`. `inferless model patch` lacks the region, and spells another differently."""
        options = ["--gpu", self.gpu, "--max-replica", str(self.max_replicas)]
        # A batch can be no larger than the number of requests that a replica is handed at once.
        options += ["--container-concurrency", str(self.batch_size or 1)]
        if self.min_replicas is not None:
            options += ["--min-replica", str(self.min_replicas)]
        if self.timeout:
            options += ["--inference-timeout", str(self.timeout)]
        if self.region and not patch:
            options += ["--region", self.region]
        if self.secret:
            options += ["--secret", self.secret]
        if self.volume and self.mount:
            options += ["--volume", self.volume, "--mount-path" if patch else "--volume-mount-path", self.mount]
        for name, value in self.variables.items():
            options += ["--env", f"{name}={value}"]
        return options

    def app_files(self, model_import_id: str | None = None) -> dict[str, bytes]:
        """The clean copy, by path. Only what is named here is in it, so no secret can slip in."""
        files = {name: (APP_FOLDER / name).read_bytes() for name in (APP_FILE, RUNTIME_FILE)}
        if self.batch_size:
            files[APP_FILE] += BATCHING.format(size=self.batch_size, window=BATCH_WINDOW_MS).encode()

        # A clone that was once deployed by the CLI alone has that deployment's id in its file.
        config = read_app_config(APP_FOLDER) | {"name": self.name, "model_import_id": model_import_id}
        files[CONFIG_FILE] = yaml.safe_dump({key: value for key, value in config.items() if value}).encode()

        for source in sorted([*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.[ch]")]):
            path = source.relative_to(PACKAGE.parent)
            # Editors leave hidden copies, and `_deployment` is the app again. Neither is part of the package.
            if all(part.isidentifier() and part != "_deployment" for part in path.with_suffix("").parts):
                files[path.as_posix()] = source.read_bytes()
        return files


def read_app_config(folder: Path) -> dict[str, str]:
    return yaml.safe_load((folder / CONFIG_FILE).read_bytes())


def default_name() -> str:
    return read_app_config(APP_FOLDER)["name"]
