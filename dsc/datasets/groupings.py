"""Candidates for undeclared groups: a table's columns, directory levels and parts of file names."""

import os
import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from dsc.datasets.manifest import Manifest
from dsc.datasets.sources import format_source_name

MAX_COLUMN_COUNT = 6
_MAX_DIRECTORY_DEPTH = 4
_MAX_TOKEN_COUNT = 8  # from the start of a file name
_MAX_SUFFIX_TOKEN_COUNT = 4  # from its end, including the extension
_PROBE_PATH_COUNT = 500
_FLAG_VALUES = {"", "0", "1", "-1", "true", "false", "yes", "no"}


class Grouping(NamedTuple):
    """One way to group the images of a manifest."""

    option: str  # the command-line option that declares these groups
    description: str  # what the images of a group have in common, such as "directory"
    names: list[str]  # each image's group, or "" if it has none
    is_from_file_name: bool = False


def iter_groupings(manifest: Manifest) -> Iterator[Grouping]:
    """Yield the candidate groupings of `manifest`: columns, then directories, then file names.

    There are none if the manifest has groups, or was listed with `--group none`.
    """
    if manifest.group_option or any(record.group for record in manifest.records):
        return
    yield from _list_column_groupings(manifest.columns)
    paths = [format_source_name(source, index) for index, source in enumerate(manifest.paths)]
    probe_paths = paths[:: len(paths) // _PROBE_PATH_COUNT + 1]
    for expression, description in _iter_path_expressions():
        pattern = re.compile(expression)
        if len(set(_capture_names(pattern, probe_paths))) > 1:
            names = _capture_names(pattern, paths)
            yield Grouping(
                format_option("--group", expression), description, names, "file name" in description
            )


def format_option(flag: str, value: str) -> str:
    """Format an option with its value, quoted for a shell."""
    return f"{flag} {shlex.quote(value)}"


def _list_column_groupings(columns: dict[str, list[str]]) -> list[Grouping]:
    """List the columns with repeated ids, by descending number of distinct values."""
    distinct_counts = {
        name: len(distinct_values)
        for name, values in columns.items()
        if 1 < len(distinct_values := set(values)) < len(values)
        and not all(value.lower() in _FLAG_VALUES for value in distinct_values)
    }
    names = sorted(distinct_counts, key=distinct_counts.__getitem__, reverse=True)
    return [
        Grouping(format_option("--group-column", name), f"value in column {name!r}", columns[name])
        for name in names[:MAX_COLUMN_COUNT]
    ]


def _iter_path_expressions() -> Iterator[tuple[str, str]]:
    """Yield each `--group` expression to try, with a description of what it captures."""
    separators = "/" if os.sep == "/" else r"/\\"
    slash, other = "/" if os.sep == "/" else f"[{separators}]", f"[^{separators}]"
    token, delimiter = f"[^{separators}_. -]+", "[_. -]"

    def repeat(expression: str, count: int) -> str:
        return f"(?:{expression}){{{count}}}" if count > 1 else expression * count

    for depth in range(1, _MAX_DIRECTORY_DEPTH + 1):
        yield f"{slash}({other}+){repeat(f'{slash}{other}+', depth)}$", "directory name"
    for index in range(_MAX_TOKEN_COUNT):
        prefix = repeat(f"{token}{delimiter}+", index)
        yield f"{slash}{prefix}({token}){delimiter}{other}*$", "part of the file name"
        if index:
            yield f"{slash}({prefix}{token}){delimiter}{other}*$", "file name prefix"
    for count in range(2, _MAX_SUFFIX_TOKEN_COUNT + 1):
        yield f"{slash}({other}+?){repeat(f'{delimiter}+{token}', count)}$", "file name prefix"
    yield rf"{slash}([^{separators}\d]*\d+)[^{separators}\d]{other}*$", "file name prefix"


def _capture_names(pattern: re.Pattern[str], paths: list[str]) -> list[str]:
    return [match[1] if match else "" for match in map(pattern.search, paths)]
