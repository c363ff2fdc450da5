"""Folders that each int4 format's own library wrote (testbed/int4_folders.py), against what it unpacks them to."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from mistral_serve import LLM, Settings, SetupError
from mistral_serve.checkpoint.budget import Budget
from mistral_serve.checkpoint.config import DEFAULT_MODEL_CONFIG, config_of, parse_config
from mistral_serve.checkpoint.files import StoredTensors
from mistral_serve.checkpoint.locate import find_checkpoint
from mistral_serve.checkpoint.prepared.write import prepare
from mistral_serve.checkpoint.source import read_matrices
from mistral_serve.entrypoints.cli import main
from mistral_serve.quant import Matrices, int4
from mistral_serve.schemas.model_config import name_of
from testbed import family
from testbed.engines import all_logits, engine_for, relative_error
from testbed.int4_folders import FOLDERS, STORED, digest
from tests.checkpoint.oracle import ours, theirs

CPU, PROMPT = torch.device("cpu"), [1, 3, 50, 60, 4]
EACH = pytest.mark.parametrize("name", FOLDERS)


def folder_of(name, parent):
    folder = shutil.copytree(family.TINY, parent / name, ignore=shutil.ignore_patterns("model*"))
    return shutil.copytree(STORED / name, folder, dirs_exist_ok=True)


def quantization_of(name):
    return json.loads((STORED / name / "config.json").read_bytes())["quantization_config"]


def unpacked(folder):
    settings = Settings(model=str(folder))
    matrices = read_matrices(find_checkpoint(settings, weights=False), settings)
    return {name_of(key): matrices.read(key, CPU).expanded() for key in matrices.keys}


def assert_as_its_library_unpacks_it(folder):
    expected, values = json.loads((folder / "unpacked.json").read_bytes()), unpacked(folder)
    assert len(expected) == 7
    assert {name: digest(values[name]) for name in expected} == expected


def rewrite(folder, ending, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(folder / "model.safetensors").items()}
    changed = {key: change(tensor) if key.endswith(ending) else tensor for key, tensor in tensors.items()}
    save_file(
        {key: each.contiguous() for key, each in changed.items() if each is not None}, folder / "model.safetensors"
    )


@EACH
def test_the_tokens_are_those_of_the_values_that_its_library_unpacks(name, tmp_path):
    folder = folder_of(name, tmp_path)
    assert_as_its_library_unpacks_it(folder)
    model, values = family.reference(family.TINY), unpacked(folder)
    model.load_state_dict({key: values[name_of(key)] for key in model.state_dict()})
    assert ours(folder, [PROMPT], quantization="nf4") == theirs(model, [PROMPT])

    runner = engine_for(folder, quantization="nf4", dtype="auto").runner
    assert runner.decoder.kernels.names["matmul"].startswith("c-")
    assert relative_error(all_logits(runner, PROMPT), model(torch.tensor([PROMPT])).logits[0]) < 0.05


def test_gptqs_second_version_stores_zero_points_as_they_are(tmp_path):
    folder = folder_of("gptq-ordered", tmp_path)
    rewrite(folder, "qzeros", lambda words: int4.paired(int4.nibbles(words) + 1).view(torch.int32))
    config = quantization_of("gptq-ordered") | {"checkpoint_format": "gptq_v2", "format": "gptq_v2"}
    family.edit_json(folder / "config.json", quantization_config=config)
    assert_as_its_library_unpacks_it(folder)


def test_the_zero_points_that_earlier_compressed_tensors_left_unpacked(tmp_path):
    folder = folder_of("compressed-asymmetric", tmp_path)
    rewrite(folder, "zero_point", lambda words: int4.nibbles(words.T).T.to(torch.int8) - 8)
    assert_as_its_library_unpacks_it(folder)


def test_a_symmetric_awq_build_is_read_by_the_zero_points_that_it_stores(tmp_path):
    folder, as_autoround_saves = folder_of("awq", tmp_path), {"sym": True, "zero_point": False}
    family.edit_json(folder / "config.json", quantization_config=quantization_of("awq") | as_autoround_saves)
    assert_as_its_library_unpacks_it(folder)


@pytest.mark.parametrize("place", ["text_config", "compression_config"])
def test_the_format_may_be_named_elsewhere_in_the_config(tmp_path, place):
    folder, adapter = folder_of("compressed", tmp_path), tmp_path / "adapter"
    config = json.loads((folder / "config.json").read_bytes())
    section, name = (config[place], "quantization_config") if place in config else (config, place)
    section[name] = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    assert_as_its_library_unpacks_it(folder)

    family.adapter(family.TINY, adapter)
    family.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(folder))
    expanded = prepare(Settings(model=str(adapter), quantization="none"), tmp_path / "out")
    assert "pack-quantized" not in (expanded / "config.json").read_text()


def test_projections_with_orders_of_their_own_are_still_right(tmp_path):
    folder = folder_of("gptq-ordered", tmp_path)
    rewrite(folder, "k_proj.g_idx", lambda groups: groups.flip(0))
    values = unpacked(folder)
    stacked = torch.cat([values[f"layers.0.self_attn.{name}_proj.weight"] for name in "qkv"])
    assert torch.equal(engine_for(folder, quantization="nf4").runner.decoder.layers[0].qkv(torch.eye(64)).T, stacked)


@pytest.mark.parametrize(
    ("name", "ending", "change", "cause"),
    [
        ("gptq-ordered", "g_idx", torch.zeros_like, "does not make groups of 32"),
        ("awq", "scales", lambda scales: scales[:1], "scales do not fit"),
        ("awq", "qweight", lambda codes: codes.float(), "no matrix of int32"),
        ("compressed-asymmetric", "zero_point", lambda _: None, "weight_zero_point"),
    ],
)
def test_damage_is_named(tmp_path, name, ending, change, cause):
    folder = folder_of(name, tmp_path)
    rewrite(folder, ending, change)
    with pytest.raises(SetupError, match=f"q_proj.weight is damaged.*{cause}"):
        engine_for(folder, quantization="nf4")


def test_the_weights_are_listed_without_opening_a_file_for_each(tmp_path):
    folder = folder_of("gptq", tmp_path)
    config, tensors = config_of(Settings(model=str(folder))), StoredTensors(folder)
    (folder / "model.safetensors").unlink()
    assert set(config.projection_names) < set(map(name_of, Matrices(config, tensors).keys))


def test_the_commands_take_it_and_prepare_rounds_nothing(tmp_path, capsys):
    folder, out = folder_of("compressed-ordered", tmp_path), tmp_path / "out"
    for command in (["check"], ["plan", "--gpu", "A100"], ["prepare", str(out)], ["ask", "Hi", "--max-tokens", "2"]):
        assert main([*command, "--model", str(folder)]) == 0
    assert (out / "model.safetensors").read_bytes() == (folder / "model.safetensors").read_bytes()
    assert main(["prepare", str(tmp_path / "again"), "--calibrate", "--model", str(folder)]) == 1
    assert "needs the original model" in capsys.readouterr().err


def test_an_adapter_is_merged_into_it(tmp_path):
    base, adapter = folder_of("awq", tmp_path), tmp_path / "adapter"
    tuned, before = family.adapter(family.TINY, adapter).merge_and_unload(), family.reference(family.TINY).state_dict()
    family.edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    values = unpacked(base)
    tuned.load_state_dict({key: new - before[key] + values[name_of(key)] for key, new in tuned.state_dict().items()})
    assert ours(adapter, [PROMPT]) == theirs(tuned, [PROMPT])
    with LLM(Settings(model=str(prepare(Settings(model=str(adapter)), tmp_path / "out")))) as llm:
        assert llm.chat([{"role": "user", "content": "Hi"}], max_tokens=2).token_ids


def test_only_an_int4_model_is_warned_of_on_a_t4(miniature, tmp_path, capsys):
    for model, warned in ((folder_of("gptq", tmp_path), True), (miniature, False)):
        assert main(["plan", "--gpu", "T4", "--model", str(model)]) == 0
        assert ("int4 weights" in capsys.readouterr().out) == warned


@pytest.mark.parametrize(("group_size", "bits"), [(128, 4.25), (-1, 4.25), (32, 5)])
def test_the_plan_counts_what_the_kernels_hold(group_size, bits):
    def weight_bytes(quantization):
        config = parse_config(DEFAULT_MODEL_CONFIG | {"quantization_config": quantization})
        return Budget.of_card(80, config, Settings()).weight_bytes

    spared = weight_bytes({"load_in_4bit": True}) - weight_bytes(quantization_of("gptq") | {"group_size": group_size})
    assert spared == pytest.approx((4.5 - bits) / 8 * 22.23e9, rel=0.001)


def scheme(**weights):
    return {"weights": {"num_bits": 4, "strategy": "group", "group_size": 128} | weights}


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("gptq", {"bits": 8}, "bits is 8"),
        ("gptq", {"group_size": 16}, "group_size is 16"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "dynamic is"),
        ("gptq", {"quant_method": "hqq"}, "(hqq)"),
        ("awq", {"version": "GEMV"}, "gemv"),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("awq", {"pack_method": "order"}, "pack_method is 'order'"),
        ("awq", {"pack_method": "reorder", "zero_point": False}, "codes may be signed"),
        ("awq", {"rotation": "hadamard"}, "rotation is 'hadamard'"),
        ("awq", {"dynamic": {"+:.*down_proj": {"group_size": 64}}}, "dynamic is"),
        ("compressed", {"format": "nvfp4-pack-quantized"}, "nvfp4"),
        ("compressed", {"config_groups": {"a": scheme(num_bits=8)}}, "num_bits is 8"),
        ("compressed", {"config_groups": {"a": scheme(), "b": scheme(group_size=64)}}, "round weights alike"),
        ("compressed", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        ("compressed", {"transform_config": {"config_groups": {"v": {"type": "hadamard"}}}}, "hadamard"),
    ],
    ids=str,
)
def test_another_variant_is_refused_by_name_before_the_download(hub, tmp_path, capsys, name, change, cause):
    folder = folder_of(name, tmp_path)
    family.edit_json(folder / "config.json", quantization_config=quantization_of(name) | change)
    hub.publish("acme/int4", {path.name: path.read_bytes() for path in folder.iterdir()})
    for command in ("ask Hi", "check", "plan --gpu A100", f"prepare {tmp_path / 'out'}"):
        assert main([*command.split(), "--model", "acme/int4"]) == 1
        assert cause in capsys.readouterr().err, command
    assert not [path for path in hub.requests if path.endswith(".safetensors")]
