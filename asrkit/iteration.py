"""Passing over more items than fit in memory."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain, islice
from typing import TypeVar

Item = TypeVar("Item")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Lists of `size` items, and a last one of the rest."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])


def started(streams: Iterable[Iterable[Item]], items: int, workers: int) -> Iterator[Iterator[Item]]:
    """The same streams in the same order, while threads read the first `items` of those that follow."""

    def start(stream: Iterable[Item]) -> Iterator[Item]:
        rest = iter(stream)
        return chain(list(islice(rest, items)), rest)

    if workers < 2:
        yield from map(iter, streams)
        return
    waiting: deque[Future[Iterator[Item]]] = deque()
    with ThreadPoolExecutor(workers) as pool:
        for stream in streams:
            waiting.append(pool.submit(start, stream))
            if len(waiting) > 2 * workers:
                yield waiting.popleft().result()
        yield from (each.result() for each in waiting)
