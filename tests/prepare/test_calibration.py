"""What the quantizer sees of a model, what that gains, and `prepare --calibrate`."""

import json
import logging
import shutil

import bitsandbytes.functional as bnb
import pytest
import torch
import torch.nn.functional as F
import transformers

from mistral_serve import Settings
from mistral_serve.batch import Job, samples
from mistral_serve.checkpoint.config import config_of
from mistral_serve.checkpoint.files import StoredTensors
from mistral_serve.checkpoint.prepared.write import prepare
from mistral_serve.entrypoints.cli import main
from mistral_serve.model.activations import Activations, product
from mistral_serve.model.weights import Weights
from mistral_serve.quant import Matrices
from mistral_serve.schemas.model_config import is_quantized
from testbed import family, pictures
from testbed.engines import all_logits, engine_for, random_ids

TINY = Settings(model=str(family.TINY))


def weights_in(folder):
    return b"".join(path.read_bytes() for path in sorted(folder.glob("*.safetensors")))


@pytest.mark.parametrize("layout", ["magistral-2506", "ministral-3b"])
def test_the_samples_pass_through_the_layers_as_in_transformers(layout):
    folder, prompts = family.relative(layout), [random_ids(family.SHORT_CONTEXT + 9), random_ids(5, seed=1)]
    matrices = Matrices(config_of(Settings(model=str(folder))), StoredTensors(folder))
    weights = Weights(matrices, torch.device("cpu"), torch.float32, "none")
    activations = Activations(weights, [rows.float() for rows in weights.embed(prompts)])
    for layer, role, parts in weights.projections():
        activations.advance(role, product(activations.inputs(layer, role), [part.expanded() for part in parts]))
    with pytest.raises(KeyError):  # they were given away
        activations.inputs(layer, role)

    decoder = family.reference(folder).get_decoder()
    expected = torch.cat([decoder(torch.tensor([prompt])).last_hidden_state[0] for prompt in prompts])
    torch.testing.assert_close(decoder.norm(activations.stream), expected, atol=1e-3, rtol=1e-3)


def test_the_bytes_depend_neither_on_the_threads_nor_on_the_compute_type(source, tmp_path, request):
    def codes(name, threads, dtype):
        torch.set_num_threads(threads)
        tensors = StoredTensors(prepare(Settings(model=str(source), dtype=dtype), tmp_path / name))
        return {key: tensors[key] for key in tensors if is_quantized(key.removesuffix(".absmax"))}

    threads = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(threads))
    torch.testing.assert_close(codes("a", 1, "bfloat16"), codes("b", 3, "float16"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("calibrated", "most"), [(False, 0.65), (True, 0.45)])
def test_a_real_model_moves_less_than_under_bitsandbytes(transplant, tmp_path, calibrated, most):
    settings, text = Settings(model=str(transplant)), (family.TINY.parents[3] / "LICENSE").read_text()
    token_ids = transformers.AutoTokenizer.from_pretrained(transplant).encode(" ".join(text.split()))[:768]
    model, ids = family.reference(transplant).requires_grad_(False), torch.tensor([token_ids])
    truth = model(ids).logits[0].log_softmax(1)
    for key, weight in model.named_parameters():
        if is_quantized(key):
            weight.copy_(bnb.dequantize_4bit(*bnb.quantize_4bit(weight, blocksize=64, quant_type="nf4")))
    folder = prepare(settings, tmp_path, samples.sample_prompts(None, settings) if calibrated else ())
    ours, theirs = all_logits(engine_for(folder, quantization="nf4").runner, token_ids), model(ids).logits[0]

    ours, theirs = (F.kl_div(each.log_softmax(1), truth, reduction="sum", log_target=True) for each in (ours, theirs))
    assert ours < most * theirs


@pytest.fixture
def calibrate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda folder, *arguments: main(["prepare", folder, "--model", TINY.model, "--calibrate", *arguments])


def test_calibrating_gives_the_same_bytes_again_and_a_model_nearer_to_the_original(calibrate, tmp_path, capsys):
    (tmp_path / "rows.csv").write_text("Text;Note\nHello there;x\n")
    own = ["rows.csv", "--prompt", "Sum up: {text}"]
    assert [calibrate("a", *own), calibrate("b", *own), calibrate("a", *own), calibrate("bare")] == [0] * 4
    assert "100%" in capsys.readouterr().err
    assert weights_in(tmp_path / "a") == weights_in(tmp_path / "b") != weights_in(tmp_path / "bare")

    token_ids = samples.sample_prompts(None, TINY)[3].token_ids[:300]
    truth = all_logits(engine_for(family.TINY).runner, token_ids)
    calibrated, default = (
        (all_logits(engine_for(folder, quantization="nf4").runner, token_ids) - truth).norm()
        for folder in (tmp_path / "a", family.TINY)
    )
    assert calibrated < 0.9 * default


def test_a_folder_that_was_rounded_otherwise_is_not_taken_for_it(calibrate, tmp_path, capsys):
    prepare(TINY, tmp_path / "plain")
    assert calibrate("plain") == 1
    assert "prepared with rounding searched; delete it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["missing.csv"], "--calibrate: there is no file"),
        (["empty.jsonl"], "no row of empty.jsonl can be used"),
        (["--prompt", "Hi"], "--prompt: it goes with --calibrate FILE"),
        (["--per-page"], "--per-page: it goes with --calibrate FILE"),
        (["--quantization", "none"], "needs the original model, and nf4"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(calibrate, tmp_path, capsys, arguments, cause):
    (tmp_path / "empty.jsonl").write_text('{"prompt": ""}\n')
    assert calibrate("out", *arguments) == 1
    assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_gpu_that_runs_out_is_named_and_nothing_is_left(calibrate, tmp_path, capsys, monkeypatch):
    def run_out(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.linalg, "cholesky", run_out)
    assert calibrate("out") == 1
    assert "calibrate on fewer rows, or add --device cpu" in capsys.readouterr().err
    assert not list(tmp_path.rglob("*.json"))


def test_a_folders_documents_are_samples_up_to_the_limits(calibrate, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(samples, "MOST_OF_A_ROW", 60)
    monkeypatch.setattr(samples, "MOST_TOKENS", 100)
    (tmp_path / "scans").mkdir()
    (tmp_path / "scans" / "0.png").write_bytes(b"torn")
    for number in (1, 2, 3):
        pictures.noise(280, 280, seed=number).save(tmp_path / "scans" / f"{number}.png")

    ours = samples.sample_prompts(None, TINY)
    theirs = samples.sample_prompts(Job(tmp_path / "scans", tmp_path / "none", "Read."), TINY)[len(ours) :]
    assert sum(len(prompt.images) for prompt in ours) == 1
    assert [(len(prompt.token_ids), len(prompt.images)) for prompt in theirs] == [(60, 1), (40, 1)]
    assert "Row 1 is left out" in caplog.text
    assert calibrate("out", "scans", "--prompt", "Read.") == 0


def test_a_document_of_too_many_pages_is_read_by_the_page(calibrate, tmp_path, caplog):
    caplog.set_level(logging.INFO, "mistral_serve")
    count, page = TINY.max_pages + 1, pictures.noise(28, 28, seed=0)
    page.save(tmp_path / "long.tif", save_all=True, append_images=[page] * (count - 1))
    assert calibrate("out", "long.tif", "--prompt", "Read.") == 1
    assert calibrate("out", "long.tif", "--prompt", "Read.", "--per-page") == 0
    assert f"Calibrating on {count} rows" in caplog.text


def test_requests_in_openais_format_are_samples(tmp_path):
    line = {"custom_id": "a", "body": {"messages": [{"role": "user", "content": "Hello"}]}}
    (tmp_path / "in.jsonl").write_text(json.dumps(line))
    (tmp_path / "in.csv").write_text("prompt\nHello\n")
    lines, table = (
        samples.sample_prompts(Job(tmp_path / name, tmp_path / "none.jsonl"), TINY) for name in ("in.jsonl", "in.csv")
    )
    assert lines[-1].token_ids == table[-1].token_ids != samples.sample_prompts(None, TINY)[-1].token_ids


def test_a_folder_with_the_earlier_rounding_is_used_as_it_is_and_the_log_says_so_once(tmp_path, caplog):
    caplog.set_level(logging.INFO, "mistral_serve")
    [stored] = [path for path in (family.TINY.parent / "volume").iterdir() if path.is_dir()]
    old = shutil.copytree(stored, tmp_path / "old")
    for folder in (old, prepare(TINY, tmp_path / "new")):
        engine_for(folder, quantization="nf4")
    assert [message.partition(" ")[0] for message in caplog.messages if "lose less" in message] == [str(old)]
    assert weights_in(old) == weights_in(stored)
