"""A user's machine beside the stand-in: a fresh clone, an empty home, and no network but loopback."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import import_module
from pathlib import Path

from tests.inferless import standin
from tests.support import namespace

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
RUNTIME_FILE = "inferless-runtime-config.yaml"


def read_pyproject(folder="."):
    toml = import_module("tomllib" if sys.version_info >= (3, 11) else "tomli")  # pytest brings tomli
    return toml.loads((ROOT / folder / "pyproject.toml").read_text())


class World:
    def __init__(self, folder, cli_bin=None):
        """`cli_bin` is the bin folder of the Inferless CLI's environment. Without it, no CLI is on PATH."""
        self.clone, self.home, self.platform, self.volumes = (folder / name for name in ("clone", "home", "api", "nfs"))
        self.cli_bin = cli_bin
        shutil.copytree(ROOT, self.clone, ignore=shutil.ignore_patterns(".*_cache", ".git", "*venv", "__pycache__"))
        self.platform.mkdir()
        self.home.mkdir()
        empty = {"imports": {}, "runtimes": {}, "uploads": {}, "secrets": {}, "hub": {}, "refuse": None}
        self._write(empty | {"remote_runs": [], "downloads": [], "newest_cli": standin.CLI_VERSION})
        certificate = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=stand-in"
        files = "-keyout key.pem -out certificate.pem"
        subprocess.run(f"{certificate} {files}".split(), cwd=self.platform, check=True, capture_output=True)

    @property
    def state(self):
        return json.loads((self.platform / "state.json").read_text())

    @contextlib.contextmanager
    def editing(self):
        """Change what the platform and the hub hold."""
        state = self.state
        yield state
        self._write(state)

    def _write(self, state):
        (self.platform / "state.json").write_text(json.dumps(state))

    def run(self, *command, cwd=None, input="", **variables):
        """Run a command beside the stand-in. It inherits none of this process's variables."""
        environment = {
            "HOME": str(self.home),
            "PATH": f"{self.cli_bin}:{os.defpath}" if self.cli_bin else str(self.home),
            "PYTHON_KEYRING_BACKEND": "keyring.backends.null.Keyring",
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "LANG": "C.UTF-8",
            "DO_NOT_TRACK": "1",
        }
        command = [sys.executable, "-I", HERE / "standin.py", self.platform, *command]
        return namespace.run(command, cwd=cwd or self.clone, env=environment | variables, input=input)

    def log_in(self):
        result = self.run("inferless", "token", "set", "--token-key", "key", "--token-secret", "secret")
        assert "Authentication finished" in result.stdout, result.stdout + result.stderr

    def deploy(self, *flags, **options):
        return self.run(sys.executable, "-m", "mistral_serve", "deploy", *flags, **options)

    @property
    def model(self):
        """The workspace's one model."""
        (entry,) = [entry for entry in self.state["imports"].values() if "model_id" in entry]
        return entry

    def built_files(self):
        with zipfile.ZipFile(self.platform / self.model["built"]["zip"]) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    def built_runtime(self):
        name = self.model["built"]["runtime"]
        return name and (self.platform / name).read_text()

    def start_replica(self, payloads):
        """Unpack the model's build, and send it payloads in a new container. The process prints their answers."""
        model = self.model
        variables = dict(model["variables"])
        for secret in model["secrets"]:
            variables |= self.state["secrets"][secret]
        if mount := model["configuration"].get("custom_volume_mount"):
            variables = {name: value.replace(mount, str(self.volumes)) for name, value in variables.items()}
        # This environment has our pins. The CLI's has the SDK and little else, and so plays the default runtime.
        python = sys.executable if self.built_runtime() else self.cli_bin / "python"
        with tempfile.TemporaryDirectory() as scratch:
            app = Path(scratch) / "app"
            shutil.unpack_archive(self.platform / model["built"]["zip"], app, "zip")
            classes = self.run(self.cli_bin / "python", "-I", HERE / "container.py", "cut-out", cwd=app)
            assert classes.returncode == 0, classes.stderr
            job = json.dumps(json.loads(classes.stdout) | {"payloads": payloads})
            return self.run(
                python, "-I", HERE / "container.py", "replica", cwd=app, input=job, HOME=scratch, **variables
            )

    def answers(self, payloads):
        result = self.start_replica(payloads)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)
