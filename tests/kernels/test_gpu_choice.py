"""The start-up's choice of GPU kernels, on a CPU. Planted kernels take Triton's place, and a table gives the times."""

import logging
import os
import re
from pathlib import Path

import pytest
import torch

from mistral_serve import Settings
from mistral_serve.checkpoint.config import parse_config
from mistral_serve.checkpoint.locate import find_checkpoint
from mistral_serve.checkpoint.source import read_matrices
from mistral_serve.kernels import JOBS, Kernels
from mistral_serve.kernels.gpu import choice, surroundings
from mistral_serve.kernels.gpu.race import Race
from mistral_serve.kernels.gpu.repacked import DTYPES, Repacked
from mistral_serve.kernels.gpu.repacked_int4 import RepackedInt4
from mistral_serve.model.batch import Span
from mistral_serve.model.decoder import Decoder
from mistral_serve.model.runner import Runner
from mistral_serve.model.weights import Weights
from mistral_serve.quant import Matrices, int4, nf4
from mistral_serve.runtime import hardware
from testbed import int4_folders, models
from testbed.engines import RandomTensors, relative_error
from tests.support import cards

pytest.importorskip("triton")
from mistral_serve.kernels.gpu import packed_matmul

CPU, DTYPE = torch.device("cpu"), torch.float16
SOURCE = models.mistral3_config(models.MINIATURE_TEXT | {"vocab_size": 64}, models.SMALL_VISION)
CONFIG = parse_config(SOURCE)
DOWN = "a 64 x 192 matmul"


@pytest.fixture(scope="module")
def weights():
    return Weights(Matrices(CONFIG, RandomTensors(SOURCE, CPU, DTYPE)), CPU, DTYPE, "nf4")


@pytest.fixture
def planted(monkeypatch):
    """Kernels that are right, by the name of their job. A test may spoil one. `calls` lists those that ran."""
    kernels = {job: getattr(Kernels(), operation) for operation, job in JOBS.items()}
    kernels |= {"matmul": lambda matrix, x, *how: matrix.matmul(x), "calls": []}

    def launch(job):
        def kernel(*arguments):
            kernels["calls"].append(job)
            return kernels[job](*arguments)

        return kernel

    fused = {operation: launch(job) for operation, job in JOBS.items()}
    monkeypatch.setattr(choice, "_fused_kernels", lambda: fused)
    monkeypatch.setattr(packed_matmul, "packed_matmul", launch("matmul"))
    monkeypatch.setattr(packed_matmul, "expand", lambda matrix: matrix.expanded(DTYPE))
    return kernels


def choose(home, seconds=cards.triton_wins, room=0, model=cards.A100):
    with cards.card(home, seconds, model) as timed:
        return choice.gpu_kernels(CONFIG, Settings(), CPU, DTYPE, room), timed


def logits(weights, kernels):
    """Of one row, of a few, and of a prompt."""
    decoder = Decoder(weights, kernels)
    runner = Runner(decoder, decoder.new_cache(8))
    token_ids, table = [token % 64 for token in range(70)], [1, 2, 3, 4, 5]
    spans = [Span(token_ids[:length], 0, table, length, is_prompt=length == 70) for length in (1, 5, 70)]
    return torch.cat([runner.forward([span]) for span in spans])


def broken(kernel):
    def fail(*arguments):
        raise RuntimeError("ptxas failed")

    return fail


def spoilt(kernel, change=lambda result: result * 1.1):
    def wrong(*arguments):
        result = kernel(*arguments)
        return tuple(map(change, result)) if isinstance(result, tuple) else change(result)

    return wrong


def with_nans(kernel):
    return spoilt(kernel, lambda result: result * torch.nan)


def test_kernels_that_are_right_and_faster_serve_every_job(weights, planted, tmp_path):
    kernels, _ = choose(tmp_path)
    planted["calls"].clear()
    logits(weights, kernels)
    assert set(kernels.names.values()) == {"triton"}
    assert set(planted["calls"]) == {"matmul", *JOBS.values()}
    assert kernels.extra_rows_are_cheap
    assert kernels.prompts_apart


@pytest.mark.parametrize("fault", [broken, spoilt, with_nans, "slow"])
@pytest.mark.parametrize("job", ["matmul", *JOBS.values()])
def test_a_kernel_that_fails_is_wrong_or_is_slower_costs_no_answer(weights, planted, tmp_path, caplog, job, fault):
    if fault != "slow":
        planted[job] = fault(planted[job])
    slow = fault == "slow" and re.compile(rf"\b{job}\b.*: triton")
    kernels, _ = choose(tmp_path, lambda key: 9 if slow and slow.search(key) else cards.triton_wins(key))

    planted["calls"].clear()
    assert relative_error(logits(weights, kernels), logits(weights, Kernels())) < 0.01
    assert set(planted["calls"]) == {"matmul", *JOBS.values()} - {job}
    assert [name for name, kernel in kernels.names.items() if kernel != "triton"] == [job]
    assert any(record.levelno == logging.WARNING for record in caplog.records) == (fault != "slow")


def test_a_rope_that_forgets_the_cache_is_caught(planted, tmp_path):
    rope = planted["rope"]
    planted["rope"] = lambda qkv, cos, sin, slots, cache, scales: rope(qkv, cos, sin, slots, cache.clone(), scales)
    assert choose(tmp_path)[0].names["rope"] == "torch"


def test_a_kernel_that_spoils_only_its_next_call_is_caught(tmp_path):
    results = iter([torch.ones(3), torch.zeros(3)])
    assert not Race(tmp_path / "times", clock=None).passes("matmul", "triton", results.__next__, torch.ones(3))


@pytest.mark.parametrize("job", ["matmul", *JOBS.values()])
def test_a_kernel_that_fails_only_later_gives_way_to_its_twin(weights, planted, tmp_path, caplog, job):
    kernels, _ = choose(tmp_path)
    planted[job] = broken(planted[job])
    assert relative_error(logits(weights, kernels), logits(weights, Kernels())) < 0.01
    assert caplog.text.count("ptxas failed") == 1
    assert "triton" not in kernels.names[job]


def is_ours(planted, projection, rows, inputs):
    planted["calls"].clear()
    projection(torch.ones(rows, inputs, dtype=DTYPE))
    return bool(planted["calls"])


@pytest.mark.parametrize("wrong_rows", [1, 17, 128, 512])
def test_a_shape_for_which_ours_is_wrong_at_any_rows_gets_it_at_none(planted, tmp_path, wrong_rows):
    planted["matmul"] = lambda matrix, x, *how: matrix.matmul(x) * (2 if x.shape == (wrong_rows, 192) else 1)
    kernels, _ = choose(tmp_path)
    for shape in CONFIG.matrix_shapes.values():
        projection = kernels.projection(nf4.random_matrix(shape, torch.Generator()))
        assert {is_ours(planted, projection, rows, shape[1]) for rows in (1, 17, 70)} == {shape != (64, 192)}
    assert kernels.names["matmul"] == "bitsandbytes+triton"
    assert not kernels.extra_rows_are_cheap


def test_an_answers_rows_are_split_alike_however_many_they_are_and_a_prompts_never(planted, tmp_path, monkeypatch):
    monkeypatch.setattr(packed_matmul, "splits_for", lambda shape, multiprocessors: 7)
    projection = choose(tmp_path)[0].projection(nf4.random_matrix((64, 192), torch.Generator()))
    planted["matmul"] = lambda matrix, x, tiling, splits, counters: splits
    for rows in (1, 16, 17, 64, 300):
        assert (projection(torch.ones(rows, 192)), projection(torch.ones(rows, 192), is_prompt=True)) == (7, 1)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(512, 256), (100, 192)])
def test_repacking_loses_nothing_and_takes_less_room(shape, dtype):
    matrix = nf4.Nf4().quantize(torch.randn(shape), torch.ones(shape[1]))
    repacked = Repacked.of(matrix, dtype)
    assert torch.equal(repacked.expanded(), matrix.expanded())
    if shape == (512, 256):
        assert 8 * (repacked.codes.nbytes + repacked.scales.nbytes) == 4.25 * 512 * 256


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("group_size", "bits"), [(32, 5), (64, 4.5), (96, 5), (128, 4.25), (256, 4.25), (-1, 4.25)])
def test_repacking_int4_loses_nothing(group_size, bits, dtype):
    for shape in [(100, 192), (128, 768)]:
        matrix = int4.random_matrix(shape, group_size, torch.Generator())
        repacked = RepackedInt4.of(matrix, dtype)
        assert torch.equal(repacked.expanded(dtype), matrix.expanded(dtype))
    assert 8 * (repacked.codes.nbytes + repacked.scales.nbytes) == bits * 128 * 768


@pytest.mark.parametrize(("fault", "name"), [(lambda kernel: kernel, "triton"), (spoilt, "torch")])
def test_int4_joins_the_race_with_its_order_of_inputs(planted, tmp_path, fault, name):
    settings = Settings(model=str(int4_folders.STORED / "gptq-ordered"))
    weights = Weights(read_matrices(find_checkpoint(settings, weights=False), settings), CPU, DTYPE, "nf4")
    planted["matmul"] = fault(planted["matmul"])
    with cards.card(tmp_path, cards.triton_wins):
        kernels = choice.gpu_kernels(weights.config, settings, CPU, DTYPE, 0)
    planted["calls"].clear()
    assert relative_error(logits(weights, kernels), logits(weights, Kernels())) < 0.01
    assert (kernels.names["matmul"], "matmul" in planted["calls"]) == (name, name == "triton")


def ours_loses(key):
    return 3.0 if ": triton" in key and " matmul " in key else cards.triton_wins(key)


def test_where_ours_serves_no_copy_is_kept(planted, tmp_path):
    kernels, timed = choose(tmp_path, lambda key: 0.5 if "expanded" in key else cards.triton_wins(key), room=10**9)
    assert kernels.names["matmul"] == "triton"
    assert not any("expanded" in key for key in timed)


@pytest.mark.parametrize(
    ("copy_seconds", "room", "copied"),
    [(0.5, 10**9, [(64, 192)]), (1.9, 10**9, []), (3, 10**9, []), (0.5, 2 * 64 * 192 * 2 - 1, [])],
    ids=["faster", "hardly faster", "slower", "no room"],
)
def test_a_copy_is_kept_only_where_it_is_used(weights, planted, tmp_path, monkeypatch, copy_seconds, room, copied):
    def seconds(key):
        return copy_seconds if key == f"{DOWN} of 64 rows: expanded" else ours_loses(key)

    kernels, _ = choose(tmp_path, seconds, room)
    expanded, expand = [], nf4.Matrix4bit.expanded
    monkeypatch.setattr(
        nf4.Matrix4bit, "expanded", lambda self, dtype: expanded.append(self.shape) or expand(self, dtype)
    )
    assert relative_error(logits(weights, kernels), logits(weights, Kernels())) < 0.01
    assert expanded == copied * CONFIG.layers


def test_copies_together_stay_within_their_room_and_the_best_comes_first(planted, tmp_path, monkeypatch):
    def seconds(key):
        return (0.2 if key.startswith(DOWN) else 0.5) if "expanded" in key else ours_loses(key)

    kernels, _ = choose(tmp_path, seconds, room=2 * 2 * (64 * 192 + 64 * 128))
    copied = []
    monkeypatch.setattr(nf4.Matrix4bit, "expanded", lambda self, dtype: copied.append(self.shape))
    for shape in CONFIG.matrix_shapes.values():
        kernels.projection(nf4.random_matrix(shape, torch.Generator()))
    assert copied == [(64, 128), (64, 192)]


def test_a_later_start_only_checks_and_another_card_is_timed_anew(planted, tmp_path):
    first, timed = choose(tmp_path)
    again, timed_again = choose(tmp_path)
    assert (again.names, timed_again) == (first.names, [])
    assert choose(tmp_path, model=hardware.Card("NVIDIA H100", 108))[1] == timed != []

    planted["matmul"] = spoilt(planted["matmul"])
    assert choose(tmp_path)[0].names["matmul"] == "bitsandbytes"


def test_a_record_that_is_damaged_or_cannot_be_written_costs_only_the_timing(planted, tmp_path):
    _, timed = choose(tmp_path)
    [record] = tmp_path.glob(".triton/*.json")
    record.write_text('{"norm: triton": "soon"')
    assert choose(tmp_path)[1] == timed
    assert choose(record)[0].names["matmul"] == "triton"  # a file, where a folder should be


def test_the_real_kernels_cannot_launch_on_a_cpu_and_so_give_way(weights, tmp_path, caplog):
    kernels, _ = choose(tmp_path)
    assert kernels.names == {"matmul": "bitsandbytes"} | dict.fromkeys(JOBS.values(), "torch")
    assert torch.equal(logits(weights, kernels), logits(weights, Kernels()))
    assert "is not used" in caplog.text


def test_our_kernels_can_be_turned_off(weights, planted, tmp_path):
    with cards.card(tmp_path, cards.triton_wins):
        logits(weights, choice.gpu_kernels(CONFIG, Settings(custom_kernels=False), CPU, DTYPE, 0))
    assert planted["calls"] == []


def test_a_t4_gets_those_of_ours_that_need_no_tensor_cores_and_no_warning(planted, tmp_path, caplog):
    names = choose(tmp_path, model=hardware.Card("Tesla T4", 40, generation=7))[0].names
    assert {job for job in names if names[job] == "triton"} == {"norm", "rope", "swiglu"}
    assert not caplog.records


def test_a_gpu_never_attends_through_cudnn(monkeypatch, request):
    request.addfinalizer(lambda: torch.backends.cuda.enable_cudnn_sdp(True))
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    torch.backends.cuda.enable_cudnn_sdp(True)
    hardware.adopt(torch.device("cuda", 0))
    assert not torch.backends.cuda.cudnn_sdp_enabled()


def test_triton_gets_the_drivers_unversioned_name_and_a_home_on_the_volume(tmp_path, monkeypatch):
    driver = tmp_path / "libcuda.so.550.54.15"
    driver.touch()
    (tmp_path / "maps").write_text(f"7f-80 r-xp 0 08:01 1 /lib/libcudart.so.12\n80-81 r-xp 0 08:01 2    {driver}\n")
    monkeypatch.setattr(surroundings, "MAPS", tmp_path / "maps")
    monkeypatch.setattr(os, "environ", {})
    assert surroundings.prepare_for_triton(Settings(prepared_dir=str(tmp_path))) == tmp_path / ".triton"
    links = Path(os.environ["TRITON_LIBCUDA_PATH"])
    assert {path.name: path.resolve() for path in links.iterdir()} == {"libcuda.so": driver, "libcuda.so.1": driver}
