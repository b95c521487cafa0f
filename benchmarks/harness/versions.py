"""Rows' versions in memory that all workers share, to tell a stale read from a fresh one."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def versions_file(rows: int) -> Iterator[str]:
    """The path that workers open as `Versions`. Every row begins at version 0."""
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(2 * rows * 8)
        yield file.name


class Versions:
    """A read is stale if it gives less than what was `confirmed` when it began.

    There are no locks, so only one process may write a row.
    """

    def __init__(self, path: str) -> None:
        with open(path, "r+b") as file:
            numbers = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")
        self.written = numbers[: len(numbers) // 2]
        """What the origin holds."""
        self.confirmed = numbers[len(numbers) // 2 :]
        """The latest version that the cache has been told of, by a call that has returned."""

    @contextmanager
    def writing(self, row: int) -> Iterator[int]:
        """Write a new version, of which the block tells the cache."""
        self.written[row] = version = self.written[row] + 1
        yield version
        self.confirmed[row] = max(version, self.confirmed[row])
