"""Detection of directories that duplicate their siblings, as after unpacking an archive twice."""

import re
from collections import defaultdict
from collections.abc import Callable

from dsc.datasets.directories.names import HELD_OUT_SPLITS, parse_split
from dsc.storage.files import read_head
from dsc.storage.retries import UnreadableFileError

_COPY_SUFFIX = re.compile(r"(?:[ _-]+copy(?: \(?\d+\)?)?| ?\(\d+\)| \d)$", re.I)
_COMPARED_BYTES = 2**20

type Subdirectories = dict[str, list[str]]  # the sorted relative image paths in each subdirectory


def get_top_directories(names: list[str]) -> set[str]:
    """Return the first component of each of `names` that has several."""
    return {name.partition("/")[0] for name in names if "/" in name}


def strip_common_directories(names: list[str]) -> list[str]:
    """Remove the leading directories that all the sorted `names` share."""
    length = 0
    while (end := names[0].find("/", length) + 1) and names[-1].startswith(names[0][:end]):
        length = end
    return [name[length:] for name in names] if length else names


def has_same_content(first: str, second: str) -> bool:
    """Return whether two files start with the same megabyte."""
    try:
        return read_head(first, _COMPARED_BYTES) == read_head(second, _COMPARED_BYTES)
    except UnreadableFileError:
        return False


def find_copies(subdirectories: Subdirectories, get_path: Callable[[str], str]) -> list[str]:
    """Return the subdirectories that contain copies of their siblings, or are a renamed copy."""

    def contains_siblings(directory: str) -> bool:
        nested = [name for name in subdirectories[directory] if "/" in name]
        if 2 * len(nested) <= len(subdirectories[directory]):
            return False
        for names in (nested, strip_common_directories(nested)):
            inner = get_top_directories(names) - {directory}
            originals = {
                f"{each}/{name}" for each in inner for name in subdirectories.get(each, ())
            }
            if originals.issuperset(names):
                # The names of one class, or of a split that restarts its numbering, prove nothing.
                if len(inner) > 1 and parse_split(directory) not in HELD_OUT_SPLITS:
                    return True
                return has_same_content(get_path(f"{directory}/{nested[0]}"), get_path(names[0]))
        return False

    def is_copy(directory: str, original: str) -> bool:
        names, originals = subdirectories[directory], subdirectories[original]
        stripped = strip_common_directories(names)
        # Two flat classes with the same files are a labelling error, which the scan reports.
        is_renamed = _COPY_SUFFIX.sub("", directory) == original
        pairs = [(names[index], originals[index]) for index in (0, len(names) // 2, -1)]
        return (
            (is_renamed or len(get_top_directories(stripped)) > 1)
            and stripped == strip_common_directories(originals)
            and all(
                has_same_content(get_path(f"{directory}/{first}"), get_path(f"{original}/{second}"))
                for first, second in pairs
            )
        )

    copies = list(filter(contains_siblings, subdirectories))
    candidates = defaultdict(list)
    for directory, names in subdirectories.items():
        if directory not in copies:
            candidates[len(names), names[0].rpartition("/")[2]].append(directory)
    for similar in candidates.values():
        shallowest = min(similar, key=lambda name: (subdirectories[name][0].count("/"), len(name)))
        for directory in similar:
            base = _COPY_SUFFIX.sub("", directory)
            original = base if base != directory and base in similar else shallowest
            if directory != original and is_copy(directory, original):
                copies.append(directory)
    return copies
