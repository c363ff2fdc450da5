import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import bitsandbytes as bnb
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from mistral_serve import Settings, SetupError
from mistral_serve.checkpoint.files import StoredTensors
from mistral_serve.checkpoint.locate import Checkpoint, find_checkpoint
from mistral_serve.checkpoint.prepared.manifest import likely_prepared_files
from mistral_serve.checkpoint.prepared.volume import prepared_folder
from mistral_serve.checkpoint.prepared.write import prepare
from mistral_serve.checkpoint.source import read_matrices
from mistral_serve.engine.loading import load
from mistral_serve.model.calibration import held_projections
from mistral_serve.model.weights import Weights
from mistral_serve.quant import nf4
from testbed.engines import engine_for

CPU = torch.device("cpu")


@pytest.fixture
def folder(miniature, tmp_path):
    return shutil.copytree(miniature, tmp_path / "model", ignore=shutil.ignore_patterns("t*.json"))


def weights_of(folder):
    return Weights(read_matrices(Checkpoint("model", None, folder), Settings()), CPU, torch.float32, "nf4")


def remove(folder, part):
    for shard in folder.glob("*.safetensors"):
        save_file({key: tensor.clone() for key, tensor in load_file(shard).items() if part not in key}, shard)


def change_config(folder, **text):
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= text
    (folder / "config.json").write_text(json.dumps(config))


SHARD = "model-00002-of-00002.safetensors"
DAMAGE = {
    "00002.safetensors is missing, cut off": lambda folder: (folder / SHARD).write_bytes(
        (folder / SHARD).read_bytes()[:-9]
    ),
    "00002.safetensors is missing": lambda folder: (folder / SHARD).unlink(),
    "lack 1 weights, such as layers.1.mlp.up_proj": lambda folder: remove(folder, "model.layers.1.mlp.up_proj"),
    "lack 1 weights, such as lm_head": lambda folder: remove(folder, "lm_head"),
    "such as vision_tower": lambda folder: remove(folder, "vision_tower"),
    r"gate_up of layer 0 has the shape \(384, 64\)": lambda folder: change_config(folder, intermediate_size=128),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_damaged_weights_are_refused(folder, cause):
    DAMAGE[cause](folder)
    with pytest.raises(SetupError, match=cause):
        engine_for(folder)


def test_a_tower_that_lacks_a_weight_is_not_run(folder):
    remove(folder, "ln_pre")
    with pytest.raises(ValueError, match=r"such as ln_pre\.weight"):
        engine_for(folder).pictures.tower.build()


def test_the_format_is_bitsandbytes():
    assert tuple(bnb.functional.get_4bit_type("nf4", device="cpu").tolist()) == nf4.VALUES
    values = torch.randn(24, 192, generator=torch.Generator().manual_seed(0))
    packed, state = bnb.functional.quantize_4bit(values, blocksize=64, quant_type="nf4")
    parts = zip(packed.chunk(3), state.absmax.chunk(3), strict=True)
    stacked = nf4.Nf4().stack([nf4.Matrix4bit(codes, scales, (8, 192)) for codes, scales in parts])
    expected = bnb.functional.dequantize_4bit(packed, state)
    assert torch.equal(nf4.plainly_expanded(stacked), expected)
    assert stacked.packed.nbytes + stacked.absmax.nbytes == values.numel() * nf4.BYTES_PER_WEIGHT


def test_short_or_misplaced_scales_never_reach_a_kernel():
    packed = torch.empty(64 * 32, 1, dtype=torch.uint8)
    for absmax in (torch.empty(63), torch.empty(64, device="meta"), torch.empty(64, dtype=torch.bfloat16)):
        with pytest.raises(ValueError, match="scales"):
            nf4.Matrix4bit(packed, absmax, (64, 64))


def test_only_the_text_layers_are_quantized_and_the_head_is_the_stored_one(miniature):
    weights, stored = weights_of(miniature), StoredTensors(miniature)
    assert [type(weights.stacked(parts)) for parts in held_projections(weights)] == [nf4.Matrix4bit] * 8
    assert torch.equal(weights.embeddings_and_head()[1], stored["language_model.lm_head.weight"])
    for name, tensor in weights.vision_module("vision_tower").items():
        assert torch.equal(tensor, stored[f"vision_tower.{name}"].float())


@pytest.mark.parametrize("dtype", ["auto", "bfloat16", "float32"])
def test_a_loaded_engine_keeps_no_file_mapped(folder, tmp_path, dtype):
    """A volume may lose the files later, and reading a page of one would then kill the process."""
    prepared = prepare(Settings(model=str(folder), device="cpu"), tmp_path / "prepared")
    engine = engine_for(prepared, quantization="nf4", dtype=dtype)
    assert engine.runner.decoder.layers
    assert str(prepared) not in Path("/proc/self/maps").read_text()


def test_reading_ahead_finds_the_prepared_files_that_will_be_loaded(folder, tmp_path):
    settings = Settings(model=str(folder), prepared_dir=str(tmp_path / "volume"), device="cpu")
    assert likely_prepared_files(settings) == []
    copy = prepared_folder(find_checkpoint(settings, weights=False), settings)
    assert likely_prepared_files(settings) == sorted(copy.glob("model*")) != []
    assert likely_prepared_files(Settings(model=str(copy))) == sorted(copy.glob("model*"))


def test_a_gpu_finds_each_later_layer_fetched_and_nothing_else(folder):
    matrices, fetched = read_matrices(Checkpoint("model", None, folder), Settings()), set()

    class Watched(StoredTensors):
        def __getitem__(self, key):
            if threading.current_thread() is not threading.main_thread():
                fetched.add(key)
            return super().__getitem__(key)

    list(Weights(type(matrices)(matrices.config, Watched(folder)), torch.device("meta"), None, "none").projections())
    assert fetched == {key for key in matrices.keys if key.startswith("language_model.model.layers.1.")} != set()


def test_only_the_loader_reads_original_weights(folder):
    """It maps them, which the count of bytes that were asked for leaves out."""

    def bytes_asked_for():
        before = psutil.Process().io_counters().read_chars
        load(Settings(model=str(folder), device="cpu", kv_cache_tokens=256), lambda *_: None)[-1].close()
        return psutil.Process().io_counters().read_chars - before

    bytes_asked_for()  # which imports
    assert bytes_asked_for() < sum(path.stat().st_size for path in folder.glob("*.safetensors")) / 10


TEXT_ANSWER = """
import sys
from mistral_serve import LLM, Settings

with LLM(Settings(model=sys.argv[1], device="cpu", kv_cache_tokens=256)) as llm:
    assert llm.chat([{"role": "user", "content": "Hello " * 200}], max_tokens=2).token_ids
print(*{"transformers", "bitsandbytes", "torchvision", "triton", "torch._dynamo"} & set(sys.modules))
"""


@pytest.mark.slow
def test_a_text_answer_from_a_prepared_folder_imports_no_library_that_it_does_not_need(miniature, tmp_path):
    prepared = prepare(Settings(model=str(miniature), device="cpu"), tmp_path / "prepared")
    assert subprocess.check_output([sys.executable, "-c", TEXT_ANSWER, prepared], text=True).strip() == ""
