"""What Triton needs from its surroundings, and containers often lack. Call this before importing it."""

import atexit
import contextlib
import json
import os
import re
import shutil
import struct
import tempfile
from pathlib import Path

from mistral_serve.settings import Settings

MAPS = Path("/proc/self/maps")


def prepare_for_triton(settings: Settings) -> Path:
    """Returns the folder under which Triton caches what it compiles."""
    # Beside the prepared weights, the cache saves later starts the compiling. In a container, home may be read-only.
    places = [os.path.expanduser(place) for place in (settings.prepared_dir, "~") if place]
    writable = next((place for place in places if os.access(place, os.W_OK)), None)
    _link_driver()
    home = Path(os.environ.setdefault("TRITON_HOME", writable or str(_scratch_folder()))) / ".triton"
    for path in Path(os.environ.get("TRITON_CACHE_DIR") or home / "cache").glob("*/*"):
        with contextlib.suppress(OSError):  # another replica may be at it too
            if _is_cut_off(path):
                shutil.rmtree(path.parent)
    return home


def _is_cut_off(path: Path) -> bool:
    """Triton trusts its cache. A cut library would kill each start, and a cut kernel would never be built again."""
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix in (".so", ".cubin"):
            # A 64-bit ELF file ends in one of its two tables, whose places and sizes are in its header.
            with path.open("rb") as file:
                first, second, *sizes = struct.unpack("<32x2Q6x4H2x", file.read(64))
            return max(first + sizes[0] * sizes[1], second + sizes[2] * sizes[3]) > path.stat().st_size
    except (ValueError, struct.error):
        return True
    return False


def _scratch_folder() -> Path:
    """This user's alone, since what lies there is run."""
    folder = Path(tempfile.mkdtemp(prefix="mistral-serve-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def _link_driver() -> None:
    """Triton 3.3 links against `libcuda.so`, and container runtimes often mount only `libcuda.so.1`."""
    if "TRITON_LIBCUDA_PATH" in os.environ:
        return
    with contextlib.suppress(OSError):  # Triton may do without, and says so if it cannot
        loaded = re.search(r"/.*/libcuda\.so[.\d]*$", MAPS.read_text(), re.MULTILINE)  # by torch
        if loaded:
            folder = _scratch_folder()
            for name in ("libcuda.so", "libcuda.so.1"):
                (folder / name).symlink_to(loaded[0])
            os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
