"""The same work on many items, a few at a time. anyio's task groups would hide our errors in an ExceptionGroup."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


async def for_each(work: Callable[[Item], Awaitable[object]], items: Iterable[Item], at_once: int) -> None:
    """An item is taken only when there is room for it. The first exception cancels the rest, as does cancelling."""
    remaining = iter(items)

    async def take_turns() -> None:
        for item in remaining:
            await work(item)

    tasks = [asyncio.create_task(take_turns()) for _ in range(at_once)]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


async def in_order(work: Callable[[Item], Awaitable[Result]], items: Sequence[Item], at_once: int) -> list[Result]:
    """Like `for_each`, with each item's result in that item's place."""
    results: dict[int, Result] = {}

    async def work_on(index: int) -> None:
        results[index] = await work(items[index])

    await for_each(work_on, range(len(items)), min(at_once, len(items)))
    return [results[index] for index in range(len(items))]
