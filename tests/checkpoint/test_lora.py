"""Adapters that PEFT saved, against PEFT's own merge."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from mistral_serve import Settings, SetupError
from mistral_serve.batch.fingerprint import model_fingerprint
from mistral_serve.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from mistral_serve.checkpoint.files import StoredTensors
from mistral_serve.checkpoint.locate import find_checkpoint, folder_fingerprint
from mistral_serve.checkpoint.prepared.manifest import check_prepared
from mistral_serve.checkpoint.prepared.volume import prepared_folder
from mistral_serve.checkpoint.prepared.write import prepare
from mistral_serve.entrypoints.cli import main
from mistral_serve.quant import Dense, nf4
from mistral_serve.schemas.model_files import find_template
from testbed import family, models
from testbed.engines import engine_for
from tests.checkpoint.oracle import PICTURE, TEXT, ours, theirs

PROMPTS = [TEXT, PICTURE]
# PEFT takes the outer config's word that the head is tied.
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


@pytest.fixture(scope="module")
def saved(miniature, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return folder, theirs(family.adapter(miniature, folder).merge_and_unload(), PROMPTS)


@pytest.fixture
def adapter(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "adapter")


@pytest.fixture
def expected(saved):
    return saved[1]


def rewrite(adapter, change):
    tensors = {key: tensor.clone() for key, tensor in load_file(adapter / ADAPTER_WEIGHTS).items()}
    save_file(change(tensors), adapter / ADAPTER_WEIGHTS)


def renamed(tensors, old, new):
    return {re.sub(old, new, key): tensor for key, tensor in tensors.items()}


def without(tensors, part):
    return {key: tensor for key, tensor in tensors.items() if part not in key}


def test_an_adapters_base_is_found_and_the_tokens_are_pefts(adapter, expected, miniature):
    assert ours(adapter, PROMPTS) == expected
    assert ours(miniature, [TEXT]) != expected[:1]


def test_an_adapter_is_found_and_known_again_without_torch(adapter):
    """A batch job with nothing to do goes no further than this."""
    code = (
        "import sys; from mistral_serve import Settings; from mistral_serve.batch import fingerprint; "
        "fingerprint.model_fingerprint(Settings(model=sys.argv[1])); print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code, adapter], text=True) == "False\n"


def test_an_unmerged_tower_would_be_caught(adapter, expected):
    rewrite(adapter, lambda tensors: without(tensors, "vision_tower"))
    text, picture = ours(adapter, PROMPTS)
    assert text == expected[0]
    assert picture != expected[1]


def test_the_key_names_of_old_transformers(adapter, expected):
    rewrite(adapter, lambda tensors: renamed(tensors, r"model\.language_model\.", "language_model.model."))
    rewrite(adapter, lambda tensors: renamed(tensors, r"model\.model\.vision_tower", "model.vision_tower"))
    assert {key.split(".")[2] for key in StoredTensors(adapter / ADAPTER_WEIGHTS)} == {"language_model", "vision_tower"}
    assert ours(adapter, PROMPTS) == expected


@pytest.mark.parametrize("merged", [True, False])
def test_weights_beside_an_adapter_are_refused_and_each_way_out_gives_pefts_tokens(tmp_path, merged):
    both, apart = tmp_path / "both", tmp_path / "apart"
    tuned = family.adapter(family.TINY, apart).merge_and_unload()
    (tuned if merged else family.reference(family.TINY)).save_pretrained(both)
    shutil.copytree(apart, both, dirs_exist_ok=True)
    with_base(str(both))(apart)
    for model in (both, apart):
        with pytest.raises(SetupError, match=r"holds both.*If it is, remove adapter_config.*If it is not, move"):
            engine_for(model)

    for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS):
        (both / name).unlink()
    prompts = [[1, 3, 50, 60, 4]]
    assert ours(both if merged else apart, prompts) == theirs(tuned, prompts) != ours(family.TINY, prompts)


def test_a_trainers_copy_of_the_config_does_not_pass_for_the_model(adapter, expected):
    (adapter / "config.json").write_text(json.dumps({"quantization_config": {"load_in_4bit": True}}))
    assert ours(adapter, PROMPTS) == expected


def test_a_base_may_be_named_from_the_adapter(adapter, expected, miniature):
    family.edit_json(adapter / ADAPTER_CONFIG, base_model_name_or_path=os.path.relpath(miniature, adapter))
    assert ours(adapter, PROMPTS) == expected


OPTIONS = {
    "rslora and patterns": {
        "use_rslora": True,
        "rank_pattern": {"v_proj": 2},
        "alpha_pattern": {r"^model\.language_model\.layers\.1\..*down_proj": 3, "q_proj": 5},
    },
    "dora": {"use_dora": True},
    "tables and a convolution": {"target_modules": ["embed_tokens", "lm_head", "patch_conv", "linear_1"]},
    "modules in full": {"modules_to_save": ["lm_head", "multi_modal_projector", "input_layernorm"]},
}


@pytest.mark.parametrize("options", OPTIONS)
def test_each_option_is_merged_as_peft_merges_it(miniature, tmp_path, options):
    merged = family.adapter(miniature, tmp_path / "adapter", **OPTIONS[options]).merge_and_unload()
    settings = Settings(model=str(tmp_path / "adapter"), quantization="none", dtype="float32", device="cpu")
    torch.testing.assert_close(family.reference(prepare(settings, tmp_path / "out")).state_dict(), merged.state_dict())


@pytest.mark.parametrize(("layout", "prompts"), [("ministral-3b", PROMPTS), ("magistral-2506", [TEXT])])
def test_an_adapter_for_a_relative(tmp_path, layout, prompts):
    merged = family.adapter(family.relative(layout), tmp_path).merge_and_unload()
    assert ours(tmp_path, prompts) == theirs(merged, prompts)


def test_it_is_merged_before_it_is_quantized(miniature, tmp_path):
    family.adapter(miniature, tmp_path / "adapter").merge_and_unload().save_pretrained(tmp_path / "merged")
    prepared = prepare(Settings(model=str(tmp_path / "adapter"), dtype="float32", device="cpu"), tmp_path / "out")
    answers = [ours(tmp_path / name, PROMPTS, quantization="nf4") for name in ("merged", "adapter", "out")]
    assert answers[0] == answers[1] == answers[2]
    assert not list(prepared.glob("adapter*"))


def test_a_small_change_to_a_4_bit_base_is_not_rounded_away(miniature, tmp_path, monkeypatch):
    def decoder(folder, **settings):
        layer = engine_for(folder, **settings).runner.decoder.layers
        return torch.cat([each.down(torch.eye(192)) for each in layer]).flatten()

    def share_kept():
        return ((decoder(adapter, quantization="nf4") - before) @ change / (change @ change)).item()

    adapter, base = tmp_path / "adapter", prepare(Settings(model=str(miniature), device="cpu"), tmp_path / "base")
    family.adapter(miniature, adapter, strength=0.002)
    family.edit_json(adapter / ADAPTER_CONFIG, base_model_name_or_path=str(base))
    before = decoder(base, quantization="nf4")
    change = decoder(adapter, quantization="none") - before

    assert share_kept() == pytest.approx(1, abs=0.1)
    monkeypatch.setattr(nf4.Nf4, "changed", lambda _, before, after, seed: Dense(after))
    assert share_kept() < 0.1


@pytest.mark.parametrize(
    "option",
    [
        {"peft_type": "IA3"},
        {"bias": "all"},
        {"lora_bias": True},
        {"init_lora_weights": "pissa_niter_4"},
        {"trainable_token_indices": [20]},
        {"alora_invocation_tokens": [4]},
        {"layer_replication": [[0, 2], [1, 2]]},
        {"an_option_of_next_year": True},
        {"lora_alpha": "many"},
    ],
    ids=str,
)
def test_an_option_that_we_lack_is_refused_by_name_before_the_base_is_sought(adapter, option):
    family.edit_json(adapter / ADAPTER_CONFIG, base_model_name_or_path="/nowhere", **option)
    with pytest.raises(SetupError, match=next(iter(option))):
        find_checkpoint(Settings(model=str(adapter)), weights=False)


def with_base(name):
    return lambda adapter: family.edit_json(adapter / ADAPTER_CONFIG, base_model_name_or_path=name)


FAULTS = {
    "no folder /nowhere\n.*base_model_name_or_path": with_base("/nowhere"),
    "names no base": with_base(None),
    "has an adapter too": with_base("."),
    "has no adapter_model.safetensors": lambda adapter: (adapter / ADAPTER_WEIGHTS).unlink(),
    "has no adapter_config.json": lambda adapter: (adapter / ADAPTER_CONFIG).unlink(),
    "cut off": lambda adapter: (adapter / ADAPTER_WEIGHTS).write_bytes(b"version https://git-lfs"),
    "adapter_config.json cannot be read": lambda adapter: (adapter / ADAPTER_CONFIG).write_text("{"),
    "is empty": lambda adapter: rewrite(adapter, lambda tensors: {}),
    "no weight for .*layers.7": lambda adapter: rewrite(adapter, lambda t: renamed(t, r"layers\.1", "layers.7")),
    "has the shape": lambda adapter: rewrite(adapter, lambda t: renamed(t, "down_proj", "up_proj")),
    "only one of the two": lambda adapter: rewrite(adapter, lambda t: without(t, "q_proj.lora_B")),
    "not a tensor of LoRA's": lambda adapter: rewrite(adapter, lambda t: renamed(t, r"lora_A\.weight", "lora_E")),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_an_adapter_that_cannot_be_merged_says_why(adapter, cause):
    FAULTS[cause](adapter)
    with pytest.raises(SetupError, match=cause):
        engine_for(adapter)


def test_a_tied_head_is_not_changed_by_halves(tmp_path):
    family.adapter(family.relative("ministral-3b"), tmp_path, modules_to_save=["lm_head"])
    with pytest.raises(SetupError, match="one tied tensor"):
        engine_for(tmp_path)


@pytest.mark.parametrize("missing", [ADAPTER_WEIGHTS, ADAPTER_CONFIG])
def test_half_an_adapter_left_beside_merged_weights_is_only_a_warning(adapter, miniature, caplog, missing):
    shutil.copytree(miniature, adapter, dirs_exist_ok=True)
    (adapter / missing).unlink()
    assert find_checkpoint(Settings(model=str(adapter)), weights=True).base is None
    assert f"no {missing}, so no adapter is merged" in caplog.text


def test_adapter_weights_that_are_not_merged_do_not_void_a_stored_fingerprint(adapter):
    (adapter / ADAPTER_CONFIG).unlink()
    assert folder_fingerprint(adapter) == []


def test_the_bases_own_template_beside_an_adapter_leaves_it_with_tekken(adapter):
    (adapter / "chat_template.jinja").write_text(models.MISTRAL_TEMPLATE + "\n")
    assert (find_checkpoint(Settings(model=str(adapter)), weights=False).folder / "tekken.json").is_file()


def test_an_adapters_tokenizer_is_used_and_does_not_hide_the_bases_template(adapter, tmp_path):
    base = tmp_path / "base"
    base.mkdir()
    for name, content in {"config": {}, "tokenizer": {}, "tokenizer_config": {"chat_template": "the base's"}}.items():
        (base / f"{name}.json").write_text(json.dumps(content))
        (adapter / f"{name}.json").write_text('{"own": true}')
    with_base(str(base))(adapter)
    folder = find_checkpoint(Settings(model=str(adapter)), weights=False).folder
    assert (find_template(folder), (folder / "tokenizer.json").read_text()) == ("the base's", '{"own": true}')


def test_another_template_is_the_one_that_is_checked_served_and_prepared(adapter, miniature, tmp_path, capsys):
    template = models.MISTRAL_TEMPLATE.replace("'[INST]'", "'[INST]Ticket: '")
    shutil.copy(miniature / "tokenizer_config.json", adapter)
    family.edit_json(adapter / "tokenizer_config.json", chat_template=template)

    assert main(["check", "--model", str(adapter)]) == 0
    assert re.search(r"(?s)LoRA adapter.*\[INST\]Ticket: What", capsys.readouterr().out)
    prepared = prepare(Settings(model=str(adapter), device="cpu"), tmp_path / "out")
    assert (prepared / "chat_template.jinja").read_text() == template
    assert not (prepared / "tekken.json").exists()
    assert (miniature / "tekken.json").exists()


def test_prepared_folders_and_journals_tell_adapters_and_bases_apart(adapter, miniature, tmp_path):
    settings = Settings(model=str(adapter), prepared_dir=str(tmp_path / "volume"), device="cpu")

    def identity():
        folder = prepared_folder(find_checkpoint(settings, weights=False), settings)
        assert check_prepared(folder).base.startswith("base@")
        return folder, str(model_fingerprint(settings))

    base = shutil.copytree(miniature, tmp_path / "base")
    with_base(str(base))(adapter)
    first = identity()
    assert identity() == first

    stat = (adapter / ADAPTER_WEIGHTS).stat()
    (adapter / ADAPTER_WEIGHTS).write_bytes((adapter / ADAPTER_WEIGHTS).read_bytes()[:-4] + bytes(4))
    os.utime(adapter / ADAPTER_WEIGHTS, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    retrained = identity()
    family.edit_json(base / "config.json", changed=True)
    assert len({*first, *retrained, *identity()}) == 6


def test_a_system_prompt_joins_a_fingerprint_only_where_it_is_used(tmp_path):
    (tmp_path / "SYSTEM_PROMPT.txt").write_text("You are {name}.")
    assert folder_fingerprint(tmp_path) == []
    (tmp_path / "SYSTEM_PROMPT.txt").write_text("First [THINK]think[/THINK].")
    assert len(folder_fingerprint(tmp_path)) == 1
