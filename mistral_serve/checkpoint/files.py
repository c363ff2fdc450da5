"""A checkpoint's safetensors files, read a tensor at a time. Importing this does not import torch."""

import contextlib
import hashlib
import json
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from mistral_serve.errors import SetupError
from mistral_serve.runtime import host

if TYPE_CHECKING:
    from torch import Tensor

INDEX = "model.safetensors.index.json"


def weight_files(folder: Path) -> list[Path]:
    """The files that transformers would load. A folder may also hold shards of an earlier save."""
    if (folder / "model.safetensors").is_file():
        return [folder / "model.safetensors"]
    try:
        names = json.loads((folder / INDEX).read_bytes())["weight_map"].values()
    except (OSError, ValueError, KeyError) as error:
        raise SetupError(f"model: {folder / INDEX} cannot be read: {error}") from None
    return [folder / name for name in sorted(set(names))]


def sha256_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


class StoredTensors(Mapping[str, "Tensor"]):
    """Those of a folder's weights or of one file, in their order there. Each is a view of its mapped file."""

    def __init__(self, path: Path) -> None:
        self._file_of: dict[str, Path] = {}
        for file in weight_files(path) if path.is_dir() else [path]:
            with _opened(file) as tensors:
                self._file_of |= dict.fromkeys(tensors.offset_keys(), file)

    def __getitem__(self, key: str) -> "Tensor":
        # Opened anew for each tensor, because all that was read stays in memory for as long as the file is mapped.
        with _opened(self._file_of[key]) as tensors:
            return tensors.get_tensor(key)

    def __contains__(self, key: object) -> bool:
        return key in self._file_of  # a Mapping's own would open the file

    def __iter__(self) -> Iterator[str]:
        return iter(self._file_of)

    def __len__(self) -> int:
        return len(self._file_of)


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[Any]:
    try:
        with safe_open(file, "pt") as tensors:
            yield tensors
    except (OSError, SafetensorError) as error:
        raise SetupError(
            f"model: {file} is missing, cut off or damaged ({error}); download or prepare the model again"
        ) from None


@contextlib.contextmanager
def reading_ahead(files: list[Path]) -> Iterator[None]:
    """Pull these files into the page cache meanwhile, so that the disk works while the libraries import."""
    done = threading.Event()

    def read() -> None:
        # More than this, and the first files would be pushed out again before their turn.
        room, buffer = host.available_memory() // 2, bytearray(16 << 20)
        with contextlib.suppress(OSError):  # the real read reports it
            for path in files:
                with path.open("rb", buffering=0) as file:
                    while room > 0 and not done.is_set() and (count := file.readinto(buffer)):
                        room -= count

    threading.Thread(target=read, name="read-ahead", daemon=True).start()
    try:
        yield
    finally:
        done.set()
