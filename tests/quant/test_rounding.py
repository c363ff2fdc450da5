"""Our rounding, against bitsandbytes' and against a search by brute force."""

import bitsandbytes.functional as bnb
import pytest
import torch

from mistral_serve.quant import nf4
from mistral_serve.quant.search import Grid

GRID = Grid(nf4.VALUES, torch.device("cpu"))


@pytest.fixture(autouse=True)
def _seeded_and_in_pieces(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(nf4, "_VALUES_AT_ONCE", 5000)


def by_bitsandbytes(values):
    return bnb.dequantize_4bit(*bnb.quantize_4bit(values, blocksize=64, quant_type="nf4"))


def test_the_scales_are_nearly_the_best_of_all():
    values, importance = torch.randn(100, 64), torch.randn(64).exp()
    scales = values.abs().amax(1, keepdim=True) * torch.linspace(-1.5, 1.5, 300)[:, None, None]
    nearest = GRID.values[((values / scales)[..., None] - GRID.values).abs().argmin(-1)] * scales
    least = (importance * (nearest - values) ** 2).sum(-1).amin(0).sum()

    def error(rounded):
        return (importance * (rounded - values) ** 2).sum()

    assert (
        error(nf4.Nf4().quantize(values, importance).expanded()) < 1.05 * least < 0.8 * error(by_bitsandbytes(values))
    )


@pytest.mark.parametrize("shape", [(130, 192), (80, 100)])
def test_bitsandbytes_reads_it_back_with_less_error_than_its_own(shape):
    values = torch.randn(shape)
    ours = nf4.Nf4().quantize(values, torch.ones(shape[1]))
    assert (ours.expanded() - values).norm() < (by_bitsandbytes(values) - values).norm()
    assert torch.equal(ours.absmax.bfloat16().float(), ours.absmax)


def test_bitsandbytes_multiplies_by_negative_scales():
    matrix, x = nf4.Nf4().quantize(torch.randn(64, 128), torch.ones(128)), torch.randn(3, 128)
    assert 0.2 < (matrix.absmax < 0).float().mean() < 0.8
    torch.testing.assert_close(matrix.matmul(x), x @ nf4.plainly_expanded(matrix).T, atol=1e-3, rtol=1e-3)


def test_what_lies_on_the_grid_stays_and_zeros_too_and_a_nan_is_not_hidden():
    values = by_bitsandbytes(torch.randn(4, 128).bfloat16().float())
    values[1], values[2, 70] = 0, torch.nan
    rounded = nf4.Nf4().quantize(values, torch.rand(128) + 0.1).expanded()
    assert torch.equal(rounded[[0, 1, 3]], values[[0, 1, 3]])
    assert rounded[2, 70].isnan()


def correlated_inputs(tokens, width=192):
    """A few are huge, and one is never active."""
    mixing = torch.randn(24, width, generator=torch.Generator().manual_seed(1))
    inputs = torch.randn(tokens, 24) @ mixing + torch.randn(tokens, width)
    inputs[:, [5, 100]] *= 300
    inputs[:, 7] = 0
    return inputs


def test_feedback_beats_the_search_alone_on_inputs_that_it_has_not_seen():
    parts, inputs, unseen = [torch.randn(40, 192), torch.randn(9, 192)], correlated_inputs(2000), correlated_inputs(500)
    values = torch.cat(parts)
    fitted = nf4.Nf4().stack(nf4.Nf4().fit(parts, inputs, inputs @ values.T))
    searched = nf4.Nf4().quantize(values, inputs.square().mean(0))
    with_feedback, without = ((unseen @ (each.expanded() - values).T).norm() for each in (fitted, searched))
    assert with_feedback < 0.8 * without


def test_feedback_makes_up_for_what_earlier_matrices_lost():
    values, inputs = torch.randn(32, 128), torch.randn(4000, 128)
    [fitted] = nf4.Nf4().fit([values], 0.7 * inputs, inputs @ values.T)
    assert (fitted.expanded() * values).sum() / values.square().sum() == pytest.approx(1 / 0.7, rel=0.05)


@pytest.mark.parametrize(("tokens", "width"), [(3, 192), (50, 110)])
def test_feedback_bears_hardly_any_tokens_and_rows_of_no_whole_blocks(tokens, width):
    values, inputs = torch.randn(16, width), correlated_inputs(tokens, width)
    [fitted] = nf4.Nf4().fit([values], inputs, inputs @ values.T)
    assert (fitted.expanded() - values).norm() < 0.2 * values.norm()
