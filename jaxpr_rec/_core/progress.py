"""Long eager jobs run in parts, so that Ctrl-C stops them between two and a terminal can show how far they are."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def with_bar(parts: Iterable[T], what: str, total: int | None = None) -> Iterable[T]:
    """The parts, with a bar that appears after two seconds, on a terminal only."""
    return tqdm(parts, what, total, leave=False, disable=None, delay=2, unit="part")
