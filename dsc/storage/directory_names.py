"""The directory that a list of paths or URLs shares, and its name."""

import re


def find_common_directory(paths: list[str]) -> str:
    """Return the common prefix of `paths` up to and including its last separator, or ""."""
    # `commonpath` would corrupt URLs. A prefix of the minimum and maximum is a prefix of all paths.
    prefix, last_path = min(paths), max(paths)
    while not last_path.startswith(prefix):
        prefix = prefix[:-1]
    return prefix[: max(prefix.rfind("/"), prefix.rfind("\\")) + 1]


def get_directory_name(directory: str) -> str:
    """Return the last component of a path or URL."""
    return re.split(r"[\\/]", directory.rstrip("\\/"))[-1]
