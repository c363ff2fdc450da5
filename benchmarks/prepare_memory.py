"""The memory that `prepare` takes as the model grows, at the 24B model's shapes.

The source is a sparse file of zeros, which needs no download and no disk. The output is written in full.
"""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path

import psutil
import torch
import transformers

from benchmarks.common import MiB, PeakMemory, hardware_name, in_new_process, print_table
from mistral_serve import Settings
from mistral_serve.checkpoint.prepared.write import prepare
from testbed import models


def write_source(folder: Path, layers: int) -> int:
    config = transformers.Mistral3Config(**models.mistral3_config(models.REAL_TEXT | {"num_hidden_layers": layers}))
    config.save_pretrained(folder)
    with torch.device("meta"):
        tensors = transformers.Mistral3ForConditionalGeneration(config).state_dict()
    entries, size = {}, 0
    for key, tensor in tensors.items():
        end = size + 2 * math.prod(tensor.shape)
        entries[key], size = {"dtype": "BF16", "shape": tensor.shape, "data_offsets": [size, end]}, end
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(file.tell() + size)
    return size


def measure(layers: int) -> list[str]:
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch) / "source"
        size = write_source(source, layers)
        before, began = psutil.Process().memory_info().rss, time.perf_counter()
        with PeakMemory(torch.device("cpu")) as peak:
            folder = prepare(Settings(model=str(source), device="cpu"), Path(scratch) / "prepared")
        seconds, written = time.perf_counter() - began, sum(path.stat().st_size for path in folder.iterdir())
    sizes = (size, written, peak.mib * MiB, peak.mib * MiB - before)
    return [str(layers), *(f"{value / 1e9:.2f}" for value in sizes), f"{sizes[2] / size:.2f}", f"{seconds:.0f}"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[1, 5], help="40 is the whole model, and writes 16 GB")
    rows = [in_new_process(measure, layers) for layers in parser.parse_args().layers]
    print(f"Real shapes on {hardware_name()}, one thread\n")
    header = [
        "Layers",
        "Source, GB",
        "Prepared, GB",
        "Peak memory, GB",
        "Of that, beyond imports",
        "Peak / source",
        "Seconds",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
