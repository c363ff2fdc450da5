"""torch's own CPU kernels, with the same bits on any number of threads.

Given several threads, torch and its BLAS cut a sum by their number. Here each call has one thread, and the large
operations are cut into pieces by their shapes alone, which then run side by side.
"""

import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

T = TypeVar("T")

ROWS, OUTPUTS, QUERIES = 512, 384, 2048  # in a piece


class Steady(TorchFunctionMode):
    """A matrix may be in a narrower type than its inputs. It is widened a piece at a time."""

    def __init__(self) -> None:
        super().__init__()
        threads = torch.get_num_threads()
        self._pool = ThreadPoolExecutor(1 + threads, "tower", _use_one_thread, (threads,))  # one hands out the pieces
        self._in_pieces: dict[Any, Any] = {F.linear: self._linear, F.scaled_dot_product_attention: self._attention}

    def run(self, work: Callable[[], T]) -> T:
        def in_mode() -> T:
            with self:
                return work()

        return self._pool.submit(in_mode).result()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._in_pieces.get(function, function)(*args, **kwargs or {})

    def _linear(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        y = rows.new_empty(len(rows), len(weight))

        def multiply(some: slice, outputs: slice) -> None:
            y[some, outputs] = F.linear(
                rows[some], weight[outputs].to(x.dtype), None if bias is None else bias[outputs]
            )

        self._each(multiply, _slices(len(rows), ROWS), _slices(len(weight), OUTPUTS))
        return y.view(*x.shape[:-1], -1)

    def _attention(self, query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        """A picture's patches all see each other, so there is no mask to cut."""
        y = torch.empty_like(query)

        def attend(head: slice, some: slice) -> None:
            parts = query[:, head, some], key[:, head], value[:, head]
            y[:, head, some] = F.scaled_dot_product_attention(*parts, **options)

        self._each(attend, _slices(query.shape[1], 1), _slices(query.shape[2], QUERIES))
        return y

    def _each(self, work: Callable[..., None], *axes: Iterable[slice]) -> None:
        list(self._pool.map(lambda piece: work(*piece), product(*axes)))


def _slices(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def _use_one_thread(default: int) -> None:
    """torch also keeps the last count for threads that start later, so another thread then sets that back."""
    torch.get_num_threads()  # the first use in a thread takes that count
    torch.set_num_threads(1)
    other = threading.Thread(target=torch.set_num_threads, args=(default,))
    other.start()
    other.join()
