"""Resolution of table cells to image files.

A cell is a path, absolute or relative to the table's directory. If no cell is, the images are
searched for by name, because tables often hold bare ids or the paths of another machine.
"""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import unquote

from dsc.datasets.directories.duplicates import has_same_content
from dsc.datasets.directories.names import MASK_DIRECTORY, find_split_in_path
from dsc.datasets.directories.walk import FileTree, iter_files
from dsc.datasets.tables.header import is_image_name
from dsc.errors import InputError
from dsc.storage.files import get_file_info
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import (
    format_truncated_list,
    is_http_url,
    is_url,
    join_path,
    make_absolute_path,
    quote_for_shell,
    redact_url,
)

_SEARCH_DEPTH = 4
_LOCAL_PROBE_COUNT, _REMOTE_PROBE_COUNT = 1000, 32  # rows
_MAX_CANDIDATE_COUNT = 100  # files compared with one cell
_AMBIGUOUS_FRACTION = 0.9  # of the best directory's matches, above which another is an alternative
_PLAIN_RELATIVE_PATH = re.compile(r"[^/\\:.~][^/\\:]*+(?:/[^/\\:.][^/\\:]*+)*+")  # normalized
_LABEL_STUDIO_PREFIX = re.compile(r"^.*\?d=|(?<![^/])[0-9a-f]{8}-(?=[^/]+$)")

type Match = tuple[str, str]  # the directory from which a cell leads to a file; the file's name


@dataclass
class ImagePathResolver:
    """Finds the files that one table names."""

    table_name: str
    base_directory: str  # of relative paths
    search_directory: str
    is_explicit: bool = False  # whether --image-folder names both directories
    listed_files: Mapping[str, str] | None = None  # paths by name within `search_directory`
    info_messages: list[str] = field(default_factory=list)
    _indexes: dict[tuple[int, bool], dict[str, list[str]]] = field(default_factory=dict)
    _directory_listings: dict[str, dict[str, str]] = field(default_factory=dict)

    def resolve_literal(self, cell: str) -> str:
        """Return `cell` as an absolute path. A backslash is a separator unless a file has it."""
        if self._local_prefix and _PLAIN_RELATIVE_PATH.fullmatch(cell):
            return self._local_prefix + cell
        path = (
            make_absolute_path(cell) if _is_absolute(cell) else join_path(self.base_directory, cell)
        )
        if "\\" in cell and (is_url(path) or not os.path.lexists(path)):
            return self.resolve_literal(cell.replace("\\", "/"))
        return path

    def has_literal_path(self, cells: Iterable[str]) -> bool:
        """Return whether any of `cells` is the path of a file."""
        for index, cell in enumerate(cells):
            if cell and not (self.is_explicit and _is_absolute(cell)):
                with suppress(UnreadableFileError):
                    path = self.resolve_literal(cell)
                    if should_probe(index, path) and get_file_info(path)[0] != "directory":
                        return True
        return False

    def count_matches(self, cells: Iterable[str]) -> int:
        """Count the distinct `cells` that name an image in the search directory."""
        return sum(bool(self._find_matches(cell)) for cell in set(cells))

    def create_mapping(self, cells: Sequence[str], split: str | None) -> Callable[[str], str]:
        """Infer from `cells` how a cell maps to a path, preferring the directories of `split`."""
        if self.has_literal_path(cells[:_LOCAL_PROBE_COUNT]):
            sample = cells[:: len(cells) // _LOCAL_PROBE_COUNT + 1]  # a probe per row is slow
            exact, inexact = self.resolve_literal, self._resolve_ignoring_case
            return exact if all(exact(cell) == inexact(cell) for cell in sample) else inexact
        return self.create_search_mapping(cells, split)

    def create_search_mapping(
        self, cells: Sequence[str], split: str | None
    ) -> Callable[[str], str]:
        """Like `create_mapping`, but search by name even if `cells` are paths of files."""
        names: dict[str, dict[str, str]] = defaultdict(dict)
        for cell in cells:
            for directory, name in self._find_matches(cell):
                names[directory][cell] = name
        ranks = self._rank_directories(names, split)
        if ranks and not self.is_explicit:
            directories = format_truncated_list([self._get_directory_path(name) for name in ranks])
            self.info_messages.append(f"Found the images of {self.table_name} in {directories}.")

        def resolve_cell(cell: str) -> str:
            matches = sorted(
                (ranks.get(directory, len(ranks)), name)
                for directory, name in (self._find_matches(cell) if ranks else ())
                if directory in ranks or directory not in names
            )
            if len(best := [name for rank, name in matches if rank == matches[0][0]]) > 1:
                raise InputError(
                    f"{self.table_name}: {redact_url(cell)!r} could be "
                    f"{format_truncated_list(best)}. Write its whole path, with the extension."
                )
            return self._files[best[0]] if best else self.resolve_literal(cell)

        return resolve_cell

    def _resolve_ignoring_case(self, cell: str) -> str:
        """Resolve a literal path as a file system that ignores case and Unicode form would."""
        path = self.resolve_literal(cell)
        with suppress(ValueError):  # a name that the file system cannot encode
            if is_url(path) or os.access(path, os.F_OK):
                return path
        directory, _, name = path.rpartition(os.sep)
        if (paths := self._directory_listings.get(directory)) is None:
            paths = self._directory_listings[directory] = {}
            with suppress(InputError, ValueError):
                for file_name, file_path in iter_files(directory, FileTree(), 1):
                    key = _fold_case(file_name)
                    paths[key] = "" if key in paths else file_path
        return paths.get(_fold_case(name)) or path

    def _rank_directories(
        self, names: dict[str, dict[str, str]], split: str | None
    ) -> dict[str, int]:
        """Rank the directories to use. Two may match the same cell only if one is a copy."""
        penalties = {directory: _compute_penalty(directory, split) for directory in names}
        ranks: dict[str, int] = {}
        owners: dict[str, str] = {}
        for directory in sorted(names, key=lambda d: (penalties[d], -len(names[d]), len(d), d)):
            matches = names[directory]
            if shared := [cell for cell in matches if cell in owners]:
                cell, owner = shared[0], owners[shared[0]]
                is_subset = len(shared) == len(matches)
                is_minor = is_subset and len(matches) < _AMBIGUOUS_FRACTION * len(names[owner])
                if is_minor or penalties[directory] > penalties[owner]:
                    continue
                if not has_same_content(
                    self._files[matches[cell]], self._files[names[owner][cell]]
                ):
                    first, second = (
                        quote_for_shell(self._get_directory_path(d)) for d in (owner, directory)
                    )
                    raise InputError(
                        f"{self.table_name}: {redact_url(cell)!r} names an image in two "
                        f"directories. Add --image-folder {first} or --image-folder {second}"
                    )
                if is_subset:
                    continue
            ranks[directory] = len(ranks)
            owners.update((cell, directory) for cell in matches if cell not in owners)
        return ranks

    def _get_directory_path(self, name: str) -> str:
        return join_path(self.search_directory, name) if name else self.search_directory

    def _find_matches(self, cell: str) -> list[Match]:
        cell = cell.replace("\\", "/")
        if matches := self._search_index(cell, is_upload=False):
            return matches
        return self._search_index(*_LABEL_STUDIO_PREFIX.subn("", unquote(cell)))

    def _search_index(self, cell: str, is_upload: int) -> list[Match]:
        """Return the files with the name of `cell` that share most parent directories with it."""
        *parents, file_name = cell.split("/")
        parents = [name for name in parents if name not in ("", ".")]
        stem, extension = _split_extension(file_name)
        for depth in range(min(len(parents), self._max_depth), -1, -1):
            split_index = len(parents) - depth
            key = _make_key(parents[split_index:], stem, bool(is_upload))
            matches: dict[bool, list[Match]] = {True: [], False: []}  # by whether stems are equal
            for name in self._get_index(depth, bool(is_upload)).get(key, [])[:_MAX_CANDIDATE_COUNT]:
                directory = "/".join(name.split("/")[: -depth - 1])
                other_stem, other_extension = _split_extension(name.rpartition("/")[2])
                if extension in ("", other_extension) and not (
                    split_index and self._is_contradicted(parents[split_index - 1], directory)
                ):
                    matches[other_stem == stem].append((directory, name))
            if best := matches[True] or matches[False]:
                return best
        return []

    def _get_index(self, depth: int, is_upload: bool) -> dict[str, list[str]]:
        """Return the file names by their stem and last `depth` parent directories."""
        if (depth, is_upload) not in self._indexes:
            index = self._indexes[depth, is_upload] = defaultdict(list)
            for name in self._files:
                *parents, file_name = name.split("/")[-depth - 1 :]
                index[_make_key(parents, _split_extension(file_name)[0], is_upload)].append(name)
        return self._indexes[depth, is_upload]

    def _is_contradicted(self, parent: str, directory: str) -> bool:
        """Return whether a cell's `parent` rules out `directory`: cat/1.jpg is not dog/1.jpg."""
        splits = {find_split_in_path(parent), find_split_in_path(directory)} - {None}
        is_outside = parent.casefold() not in directory.casefold().split("/")
        return len(splits) > 1 or (is_outside and parent.casefold() in self.image_directory_names)

    @cached_property
    def _local_prefix(self) -> str:
        is_posix_path = os.sep == "/" and not is_url(self.base_directory)
        return join_path(self.base_directory, "x").removesuffix("x") if is_posix_path else ""

    @cached_property
    def _files(self) -> Mapping[str, str]:
        files = {}
        # A web server lists nothing, and a directory beside the table may be unreadable.
        with suppress(InputError):
            if self.listed_files is None and not is_http_url(self.search_directory):
                depth = None if self.is_explicit else _SEARCH_DEPTH
                for name, path in iter_files(self.search_directory, FileTree(), depth):
                    if is_image_name(name) or not re.search(r"\.[A-Za-z]\w*$", name):
                        files[name] = path
        return self.listed_files or files

    @cached_property
    def _max_depth(self) -> int:
        return max((name.count("/") for name in self._files), default=0)

    @cached_property
    def image_directory_names(self) -> set[str]:
        """Return the case-folded base names of the directories that contain images."""
        return {f"/{name}".rsplit("/", 2)[-2].casefold() for name in self._files}


def should_probe(row_index: int, path: str) -> bool:
    """Limit remote requests to the first rows, and then to the rows at powers of two."""
    return row_index < _REMOTE_PROBE_COUNT or row_index.bit_count() == 1 or not is_url(path)


def _compute_penalty(directory: str, split: str | None) -> tuple[bool, ...]:
    """Penalize masks, then other splits. Validation rows fall back to the training directory."""
    actual = find_split_in_path(directory) if split else None
    has_masks = any(map(MASK_DIRECTORY.fullmatch, directory.split("/")))
    is_fallback = (split, actual) == ("val", "train")
    return has_masks, actual not in (split, None), actual != split, not is_fallback


def _is_absolute(cell: str) -> bool:
    return is_url(cell) or os.path.isabs(cell) or cell.startswith("~/")


def _split_extension(file_name: str) -> tuple[str, str]:
    """Return the stem and the image extension in lower case. `cat.12` has no such extension."""
    stem, _, extension = file_name.rpartition(".")
    return (stem, extension.lower()) if is_image_name(file_name) else (file_name, "")


def _fold_case(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _make_key(parents: list[str], stem: str, is_upload: bool) -> str:
    """Ignore what programs alter: Excel writes 007 as 7, and Label Studio `a (1)` as `a_1`."""
    if number := re.fullmatch(r"(\d+)(?:\.0)?", stem):
        stem = number[1].lstrip("0") or "0"
    key = _fold_case("/".join([*parents, stem])).replace(" ", "_")
    return re.sub(r"[^-\w./]", "", key) if is_upload else key
