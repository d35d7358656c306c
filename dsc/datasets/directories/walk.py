"""Directory traversal that lists each image once, and records the entries that it skips."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from dsc.errors import InputError
from dsc.imaging.formats import EXTENSIONS, HEAD_BYTES, detect_format
from dsc.imaging.gdal import GDAL_EXTENSIONS, is_gdal_raster
from dsc.storage import archives
from dsc.storage.compound_paths import parse_array_item
from dsc.storage.concurrent_requests import map_requests
from dsc.storage.files import read_head
from dsc.storage.retries import (
    PermanentStorageError,
    TransientStorageError,
    UnreadableFileError,
    call_with_retries,
)
from dsc.storage.urls import (
    describe_error,
    format_count,
    format_truncated_list,
    get_filesystem,
    get_suffix,
    is_url,
    join_path,
    redact_url,
)

_BATCH_SIZE = 1024  # entries
_ZARR_METADATA = "zarr.json"  # a model or a store that was saved among the images
_SYSTEM_NAMES = {"__MACOSX", "__pycache__", "@eaDir", "lost+found"}
_SYSTEM_NAMES |= {"$RECYCLE.BIN", "System Volume Information"}


@dataclass
class FileTree:
    """Names are relative to the directory that was scanned, with forward slashes."""

    images: dict[str, str] = field(default_factory=dict)  # name to full path
    directories: list[str] = field(default_factory=list)
    ignored: list[str] = field(default_factory=list)
    duplicate_links: list[str] = field(default_factory=list)  # links to what was found already

    def get_warnings(self) -> list[str]:
        """Return a warning for each kind of skipped entry."""
        skipped = {"hidden or non-image file": self.ignored, "repeated link": self.duplicate_links}
        return [
            f"Ignored {format_count(len(names), kind)}: {format_truncated_list(sorted(names))}."
            for kind, names in skipped.items()
            if names
        ]


class _Entry(NamedTuple):
    name: str  # relative to the root
    path: str
    target: str  # `path` with symbolic links resolved
    is_directory: bool
    is_link: bool = False


def is_hidden(name: str) -> bool:
    """Return whether `name` is a dot file or a system directory."""
    return name.startswith(".") or name in _SYSTEM_NAMES


def is_image(path: str) -> bool:
    """Test the extension, so that a corrupt image is reported later, or else the content."""
    if get_suffix(path) in EXTENSIONS or parse_array_item(path):
        return True
    if get_suffix(path) in GDAL_EXTENSIONS and is_gdal_raster(path):
        return True
    try:
        return detect_format(read_head(path, HEAD_BYTES)) is not None
    except UnreadableFileError:
        return False


def scan_tree(root: str) -> FileTree:
    """List the images under `root`, sorted by name."""
    tree = FileTree()
    tree.images = dict(sorted(iter_images(root, tree)))
    return tree


def iter_images(root: str, tree: FileTree) -> Iterator[tuple[str, str]]:
    """Yield each image's name and path, unordered, and record the other entries in `tree`."""
    files = iter_files(root, tree)
    while batch := dict(islice(files, _BATCH_SIZE)):
        unknown = [name for name in batch if name[name.rfind(".") :].lower() not in EXTENSIONS]
        results = map_requests(is_image, [batch[name] for name in unknown])
        for name, has_image_content in zip(unknown, results, strict=True):
            if not has_image_content:
                tree.ignored.append(name)
                del batch[name]
        yield from batch.items()


def iter_files(root: str, tree: FileTree, depth: int | None = None) -> Iterator[tuple[str, str]]:
    """Yield the name and path of each file at most `depth` directories below `root`.

    All the directories of one depth are listed in parallel.
    """
    top = _Entry("", root, root if is_url(root) else os.path.realpath(root), is_directory=True)
    seen: set[str] = set()  # the real paths of directories and of links
    level: list[_Entry] = [top]
    links: list[_Entry] = []
    while level:
        directories = []
        for entry in sorted(level):
            parent, name = os.path.split(entry.target)
            is_listed = entry.is_link and parent in seen and not is_hidden(name)
            if entry.target in seen or (is_listed and os.path.exists(entry.target)):
                tree.duplicate_links.append(entry.name)
            elif entry.is_directory:
                if depth is None or entry.name.count("/") < depth:
                    directories.append(entry)
            else:
                yield entry.name, entry.path
            seen.add(entry.target)
        level = []
        for directory, entries in zip(
            directories, map_requests(_list_entries, directories), strict=True
        ):
            for entry in _filter_entries(top, directory, entries, tree):
                if entry.is_link or entry.is_directory or entry.target in seen:
                    (links if entry.is_link else level).append(entry)
                else:
                    yield entry.name, entry.path
        # Links come last, so that a file that is also reached directly keeps its own class.
        if not level:
            level, links = links, []


def _filter_entries(
    top: _Entry, directory: _Entry, entries: Iterator[_Entry], tree: FileTree
) -> Iterator[_Entry]:
    """Yield the `entries` of `directory`, and record those to skip in `tree`."""
    first = list(islice(entries, _BATCH_SIZE))
    if directory.name and any(
        entry.name == f"{directory.name}/{_ZARR_METADATA}" for entry in first
    ):
        tree.ignored.append(directory.name)
        return
    if directory.name:
        tree.directories.append(directory.name)
    for entry in chain(first, entries):
        if is_hidden(entry.name.rpartition("/")[2]):
            tree.ignored.append(entry.name)
        elif entry.is_link and (_contains(entry, directory) or _contains(entry, top)):
            tree.duplicate_links.append(entry.name)  # a loop, which would also include the siblings
        else:
            yield entry


def _contains(outer: _Entry, inner: _Entry) -> bool:
    return inner.target.startswith(os.path.join(outer.target, ""))


def _list_entries(directory: _Entry) -> Iterator[_Entry]:
    """List the first batch of entries eagerly, with retries, and the rest lazily."""
    path, prefix = directory.path, directory.name and f"{directory.name}/"

    def start_listing() -> Iterator[_Entry]:
        if member := archives.locate_member(path if is_url(path) else f"{path}/"):
            rest = _list_archive_entries(directory, prefix, *member)
        else:
            list_entries = _list_remote_entries if is_url(path) else _list_local_entries
            rest = list_entries(directory, prefix)
        return chain(list(islice(rest, _BATCH_SIZE)), rest)

    try:
        return call_with_retries(path, start_listing)
    except TransientStorageError, MemoryError:
        raise
    except PermanentStorageError as reason:
        raise InputError(f"Cannot list {redact_url(path)}: {reason}.") from None
    except Exception as error:  # each fsspec back end has exceptions of its own
        raise InputError(f"Cannot list {redact_url(path)}: {describe_error(error)}.") from None


def _list_local_entries(directory: _Entry, prefix: str) -> Iterator[_Entry]:
    base = os.path.join(directory.target, "")
    with os.scandir(directory.path) as entries:
        for entry in entries:
            name, path = prefix + entry.name, entry.path
            if entry.is_symlink():
                target = os.path.realpath(path)
                yield _Entry(name, path, target, os.path.isdir(target), is_link=True)
            else:
                target = path if directory.target == directory.path else base + entry.name
                yield _Entry(name, path, target, entry.is_dir())


def _list_archive_entries(
    directory: _Entry, prefix: str, archive: archives.Archive, inner_path: str
) -> Iterator[_Entry]:
    parent = directory.path
    for name, is_directory in archive.list_entries(inner_path).items():
        path = join_path(parent, name) if is_url(parent) else f"{parent}/{name}"
        yield _Entry(prefix + name, path, path, is_directory)


def _list_remote_entries(directory: _Entry, prefix: str) -> Iterator[_Entry]:
    fs, inner_path = get_filesystem(directory.path)
    for info in fs.ls(inner_path, detail=True):
        # Some tools make an empty object that stands for the directory itself.
        if info["name"].strip("/") != inner_path.strip("/"):
            name = info["name"].rstrip("/").rpartition("/")[2]
            path = join_path(directory.path, name)
            yield _Entry(prefix + name, path, path, info["type"] == "directory")
