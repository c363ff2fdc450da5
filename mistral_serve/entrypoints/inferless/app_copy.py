"""The app in a folder of its own. Inferless's CLI uploads its working folder whole, so nothing else may be there."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

import yaml

from mistral_serve.entrypoints.inferless.deployment import CONFIG_FILE, Deployment, read_app_config
from mistral_serve.errors import SetupError

CHECKSUMS_FILE = ".mistral-serve.sha256"  # as sha256sum writes it. It tells our files from the user's.


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def write_copy(deployment: Deployment, folder: Path) -> str | None:
    """Fill the folder, or bring an earlier copy up to date. Returns the import's id, if the CLI has left one there."""
    files = deployment.app_files()
    config = files.pop(CONFIG_FILE)  # written once, and then the CLI's to change
    checksums = "".join(_checksum(name, content) for name, content in files.items())
    try:
        earlier = _earlier_files(folder, checksums)
        if not (folder / CONFIG_FILE).exists():
            write_files(folder, {CONFIG_FILE: config})
        kept = read_app_config(folder)
        if not isinstance(kept, dict) or kept.get("name") != deployment.name:
            raise SetupError(
                f"--copy-to: {folder / CONFIG_FILE} does not describe {deployment.name}; "
                "give the name in that file as --name, or choose another folder"
            )
        for path in earlier:
            path.unlink()
        write_files(folder, files | {CHECKSUMS_FILE: checksums.encode()})
    except yaml.YAMLError:
        raise SetupError(f"--copy-to: {folder / CONFIG_FILE} is not YAML; mend it, or choose another folder") from None
    except OSError as error:
        raise SetupError(f"--copy-to: cannot use {folder}: {error}") from None
    return kept.get("model_import_id")


def _earlier_files(folder: Path, checksums: str) -> list[Path]:
    """What an earlier run wrote, even one that was cut short. Any other file is refused."""
    if (folder / CHECKSUMS_FILE).is_file():
        checksums += (folder / CHECKSUMS_FILE).read_text(errors="replace")
    earlier = []
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if not path.is_symlink() and (path.is_dir() or name in (CONFIG_FILE, CHECKSUMS_FILE)):
            continue
        if path.is_symlink() or not _is_ours(path, name, checksums):
            raise SetupError(
                f"--copy-to: {path} is not a file of the copy, or has been changed, and the CLI would upload it. "
                "Nothing was written. Move it out, or choose an empty folder."
            )
        earlier.append(path)
    return earlier


def _is_ours(path: Path, name: str, checksums: str) -> bool:
    if path.match("__pycache__/*.pyc"):  # which a remote run leaves
        return True
    return f"  {name}\n" in checksums and _checksum(name, path.read_bytes()) in checksums


def _checksum(name: str, content: bytes) -> str:
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n"
