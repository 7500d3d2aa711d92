"""Passing over more items than fit in memory."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import TypeVar

Item = TypeVar("Item")


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    """Lists of `size` items, and a last one of the rest."""
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])
