"""The C matmuls against bitsandbytes, in each variant that this machine can build and run."""

import functools
import subprocess
import sys

import pytest
import torch

from mistral_serve.kernels.cpu.library import Library
from mistral_serve.quant import Dense, int4, nf4
from mistral_serve.runtime import hardware
from tests.kernels.variants import TARGETS, noise, variant, worst_row


# Where a variant must be emulated it takes long to build, so only one of CI's two runs has those.
@pytest.fixture(params=[pytest.param(name, marks=[pytest.mark.runtime] * ("512" in name)) for name in TARGETS])
def matmuls(request):
    return variant(request.param)


def quantized(outputs, inputs):
    return nf4.Nf4().quantize(noise(outputs, inputs), torch.ones(inputs))


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 64, 64), (3, 33, 192), (64, 130, 576), (131, 200, 128)])
def test_the_4_bit_matmul_is_within_its_rounding_of_bitsandbytes(matmuls, rows, outputs, inputs):
    matrix, x = quantized(outputs, inputs), noise(rows, inputs)
    assert worst_row(matmuls.nf4(matrix)(x), matrix.matmul(x)) < 0.015


def test_each_weight_is_read_from_its_place(matmuls):
    matrix = quantized(70, 128)
    scales = matrix.absmax.repeat_interleave(64).view(70, 128)
    errors = (matmuls.nf4(matrix)(torch.eye(128)).T - matrix.expanded(torch.float32)) / scales
    assert errors.abs().max() < 0.5 / 124  # the table's rounding


@pytest.mark.parametrize("group_size", [32, 64, 96, 128, 256, -1])
def test_each_int4_weight_is_read_exactly_and_zero_points_cost_no_precision(matmuls, group_size):
    matrix, x = int4.random_matrix((70, 576), group_size, torch.Generator()), noise(67, 576) + 1
    linear = matmuls.int4(matrix)
    torch.testing.assert_close(linear(torch.eye(576)).T, matrix.expanded(), rtol=1e-4, atol=1e-7)
    assert worst_row(linear(x), x @ matrix.expanded().T) < 0.015


def test_no_sum_overflows_on_the_largest_weights_and_inputs(matmuls):
    codes = torch.tensor([0x00, 0xFF, 0x0F, 0xF0], dtype=torch.uint8).repeat_interleave(32)[:, None]
    matrix = nf4.Matrix4bit(codes, torch.ones(4), (4, 64))
    # Equal inputs fill a lane, and a few large ones a pair. Every subset of a piece's first eight is tried.
    subsets = (torch.arange(1, 256)[:, None] >> torch.arange(8) & 1).float()
    x = torch.cat([subsets.repeat(1, 8), torch.nn.functional.pad(subsets, (0, 56))])
    x = torch.cat([x, -x, x * torch.tensor([1, -1]).repeat(32)])
    errors = (matmuls.nf4(matrix)(x) - matrix.matmul(x)).abs() / x.abs().sum(1, keepdim=True)
    assert errors.max() < 0.02


def test_an_outlier_costs_only_its_neighbours_their_precision(matmuls):
    matrix, x = quantized(64, 256), noise(4, 256)
    linear, spiked = matmuls.nf4(matrix), x.clone()
    x[:, :16], spiked[:, :16], spiked[:, 0] = 0, 0, 1000
    assert worst_row(linear(spiked) - linear(spiked - x), matrix.matmul(x)) < 0.015


def test_zeros_stay_zero_and_a_nan_is_not_hidden(matmuls):
    x = torch.zeros(3, 128)
    x[1, 70], x[2, 3] = torch.nan, torch.inf
    y = matmuls.nf4(quantized(16, 128))(x)
    assert not y[0].any()
    assert not y[1:].isfinite().any()


@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 3, 32), (7, 101, 576), (8, 64, 64)])
def test_an_unquantized_matrix_is_multiplied_in_float32(matmuls, rows, outputs, inputs):
    matrix, x = noise(outputs, inputs).bfloat16(), noise(rows, inputs)
    assert worst_row(matmuls.bfloat16(Dense(matrix))(x), x @ matrix.float().T) < 1e-5


def test_a_table_in_8_bits_is_read_and_multiplied_within_its_rounding(matmuls):
    table, x = noise(2100, 192) * torch.logspace(-6, 6, 2100)[:, None], noise(5, 192)
    table[7], table[9, 70] = 0, torch.nan
    embeddings, head = matmuls.in_8_bits(table)
    rows, steps = embeddings(torch.arange(2100)), table.view(2100, 3, 64).abs().amax(2).repeat_interleave(64, 1) / 124
    assert torch.equal(rows.isnan(), steps.isnan())
    assert not ((rows - table).abs() > 0.51 * steps).any()
    assert worst_row(head(x)[:, 10:], x @ rows[10:].T) < 0.015
    assert head(x)[:, 9].isnan().all()
    for token_id in (-1, 2100):
        with pytest.raises(IndexError):
            embeddings(torch.tensor([token_id]))


def test_in_bfloat16_only_the_results_are_rounded():
    """For this CPU's own instructions, since the 16-bit matmul has a variant for AVX512-BF16."""
    narrow, wide = Library(torch.bfloat16), variant("plain")
    x, matrix, head = noise(7, 192).bfloat16(), quantized(70, 192), noise(101, 192).bfloat16()
    torch.testing.assert_close(narrow.nf4(matrix)(x), wide.nf4(matrix)(x.float()).bfloat16())
    torch.testing.assert_close(narrow.bfloat16(Dense(head))(x), (x.float() @ head.float().T).bfloat16())


def test_an_input_of_another_width_is_refused(matmuls):
    with pytest.raises(ValueError, match="128 inputs was given 64"):
        matmuls.nf4(quantized(16, 128))(noise(2, 64))


def test_a_rows_result_depends_neither_on_its_neighbours_nor_on_the_threads(matmuls, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    x = noise(70, 256)
    uniform = matmuls.int4(int4.random_matrix((300, 256), 64, torch.Generator()))
    dense, head = matmuls.bfloat16(Dense(noise(300, 256).bfloat16())), matmuls.in_8_bits(noise(300, 256)).head
    for linear in (matmuls.nf4(quantized(300, 256)), uniform, dense, head):
        torch.set_num_threads(3)
        together = linear(x)
        torch.set_num_threads(1)
        assert torch.equal(together, torch.cat([linear(row[None]) for row in x]))


def test_every_variant_computes_the_same_integers(matmuls):
    matrix, x = quantized(64, 256), noise(5, 256)
    assert worst_row(matmuls.nf4(matrix)(x), variant("plain").nf4(matrix)(x)) < 1e-6


@pytest.mark.skipif(not hardware.cpu_has_bfloat16(), reason="bitsandbytes gives its advice only with AVX512-BF16")
def test_nobody_is_advised_to_install_a_kernel_that_ours_replaces():
    program = "import mistral_serve.quant.nf4, bitsandbytes"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert "kernels" not in done.stderr
