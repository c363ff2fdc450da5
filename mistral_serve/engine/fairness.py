"""Who goes first when the batch, the cache or a step cannot take everyone. These functions change nothing.

A *seat* is a place in the running batch. A *caller* is whoever sent some sequences together, such as the choices of one
request or the rows of one table. A *team* is the callers who have one key. Teams share alike, and then so do the
callers within each. Without named keys, everyone is in one team.
"""

from collections import Counter
from collections.abc import Callable, Iterable
from operator import attrgetter

from mistral_serve.engine.sequence import Sequence

Party = Callable[[Sequence], object]
_TEAM: Party = attrgetter("team")
_CALLER: Party = attrgetter("caller")


def in_turn(waiting: Iterable[Sequence], running: list[Sequence]) -> list[Sequence]:
    """The order of admission: everyone's first seat comes before anyone's second. Ties go by arrival."""
    return _by_turns(_TEAM, _by_turns(_CALLER, waiting, running), running)


def first_to_give_way(running: list[Sequence]) -> Sequence:
    """The youngest sequence of whoever has the most seats. The oldest of all is chosen only if it is alone."""
    teams, callers = _seats(_TEAM, running), _seats(_CALLER, running)
    return max(reversed(running), key=lambda sequence: (teams[sequence.team], callers[sequence.caller]))


def displaced_by(newcomer: Sequence, running: list[Sequence]) -> Sequence | None:
    """Who must make room, if anyone. They are left no worse off than the newcomer, so they cannot strike back."""
    teammates = [sequence for sequence in running if sequence.team == newcomer.team]
    for party, rivals in ((_TEAM, running), (_CALLER, teammates)):
        seats = _seats(party, rivals)
        if max(seats.values(), default=0) >= seats[party(newcomer)] + 2:
            return first_to_give_way(rivals)
    return None


def share_prompt_tokens(running: list[Sequence], budget: int) -> dict[Sequence, int]:
    """How many tokens of each prompt a step computes. What one team leaves of its equal part goes to the others."""
    teams: dict[object, dict[Sequence, int]] = {}
    for sequence in running:
        if not sequence.decoding and sequence.computable:
            teams.setdefault(sequence.team, {})[sequence] = sequence.computable
    shares: dict[Sequence, int] = {}
    for served, wanted in enumerate(sorted(teams.values(), key=lambda wanted: sum(wanted.values()))):
        shares |= _share_within_team(wanted, (budget - sum(shares.values())) // (len(teams) - served))
    return shares


def _share_within_team(wanted: dict[Sequence, int], budget: int) -> dict[Sequence, int]:
    """Half of the budget is kept for the oldest prompt, so that a document moves however many questions keep coming.

    The rest goes to the shortest first, so that a question does not wait behind a document.
    """
    oldest = next(iter(wanted))
    shares = dict.fromkeys(wanted, 0)
    shares[oldest] = min(wanted[oldest], (budget + 1) // 2)
    budget -= shares[oldest]
    for sequence in sorted(wanted, key=lambda s: s.pending):
        more = min(wanted[sequence] - shares[sequence], budget)
        shares[sequence] += more
        budget -= more
    return {sequence: tokens for sequence, tokens in shares.items() if tokens}


def _by_turns(party: Party, waiting: Iterable[Sequence], running: list[Sequence]) -> list[Sequence]:
    seats = _seats(party, running)
    turns = {}
    for sequence in waiting:
        turns[sequence] = seats[party(sequence)]
        seats[party(sequence)] += 1
    return sorted(turns, key=turns.__getitem__)


def _seats(party: Party, running: list[Sequence]) -> Counter[object]:
    return Counter(map(party, running))
