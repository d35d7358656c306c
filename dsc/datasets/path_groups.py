"""`--group`: the groups that a regular expression captures from the images' paths."""

import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
lazy import regex  # unlike `re`, it has a timeout

from dsc.errors import InputError
from dsc.types import Array

# The CPU time for matching --group against all paths is the sum of these.
GROUP_TIMEOUT_SECONDS = 3.0
GROUP_TIMEOUT_SECONDS_PER_PATH = 0.001


def iter_group_names(
    paths: Iterable[str], path_count: int, expression: str, capture: str | None = None
) -> Iterator[str]:
    """Yield the group of each of `paths`, or "" where `expression` does not match.

    The group is the named `capture`, or else the first capture, or else the entire match.
    """
    try:
        pattern = regex.compile(expression)
    except regex.error as error:
        raise InputError(f"--group {expression!r} is not a regular expression: {error}.") from None
    timeout = GROUP_TIMEOUT_SECONDS + GROUP_TIMEOUT_SECONDS_PER_PATH * path_count
    deadline = time.process_time() + timeout
    for path in paths:
        try:
            match = pattern.search(path, timeout=max(deadline - time.process_time(), 0))
        except TimeoutError:
            raise InputError(
                f"--group {expression!r} timed out after {timeout:.0f} s, at {path!r}. Remove "
                r"nested repetition, which backtracks exponentially: write (\w+), not (\w+_?)+."
            ) from None
        yield (match[capture or min(pattern.groups, 1)] or "") if match else ""


class ImageGroups(NamedTuple):
    """The group of each image of a run, in four bytes per image."""

    names: list[str]  # in order of first appearance
    indices: Array  # (image,): into `names`

    @classmethod
    def from_names(cls, image_group_names: Iterable[str]) -> ImageGroups:
        """Index the group name of each image."""
        index_by_name: dict[str, int] = {}
        indices = np.fromiter(
            (index_by_name.setdefault(name, len(index_by_name)) for name in image_group_names),
            np.int32,
        )
        return cls(list(index_by_name), indices)

    def get_names(self, image_indices: Array) -> list[str]:
        """Return the group name of each of `image_indices`."""
        return [self.names[index] for index in self.indices[image_indices]]
