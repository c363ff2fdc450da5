"""What a sample of verdicts says about all documents of its kind. SciPy would be too large for a laptop."""

import math
from collections.abc import Iterable
from fractions import Fraction
from itertools import groupby
from statistics import NormalDist
from typing import NamedTuple

_Z = NormalDist().inv_cdf(0.975)


class Threshold(NamedTuple):
    confidence: float  # cells with less are to be checked
    right: int  # of the others
    of: int


def interval(right: int, of: int) -> tuple[float, float]:
    """Wilson's, at 95%. Unlike the usual one, it does not take 10 of 10 for certainty."""
    centre = right + _Z**2 / 2
    spread = _Z * math.sqrt(right * (of - right) / of + _Z**2 / 4)
    return max((centre - spread) / (of + _Z**2), 0), min((centre + spread) / (of + _Z**2), 1)


def sign_test(wins: int, losses: int) -> float:
    """The chance of so uneven a split between two that are equally good. For pairs of verdicts it is McNemar's test."""
    ways, tail = 1, 0
    for count in range(min(wins, losses) + 1):
        tail += ways
        ways = ways * (wins + losses - count) // (count + 1)
    return float(min(Fraction(2 * tail, 2 ** (wins + losses)), Fraction(1)))


def lowest_threshold(scored: Iterable[tuple[float, bool]], accuracy: float) -> Threshold | None:
    """The one that leaves the fewest cells to check, while that share of the others is right."""
    best, right, of = None, 0, 0
    for confidence, alike in groupby(sorted(scored, reverse=True), key=lambda each: each[0]):
        verdicts = [is_right for _, is_right in alike]
        right, of = right + sum(verdicts), of + len(verdicts)
        if right / of >= accuracy:
            best = Threshold(confidence, right, of)
    return best
