"""The paths of the maps that `predict --maps` writes."""

import os
import posixpath
import unicodedata
from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from dsc.api.options import PredictOptions
from dsc.errors import InputError
from dsc.imaging.maps import MAP_PRODUCER
from dsc.storage.compound_paths import list_files, remove_channels
from dsc.storage.concurrent_requests import map_requests
from dsc.storage.files import path_exists
from dsc.storage.outputs import check_output_location, is_unmodified_output
from dsc.storage.urls import is_url, join_path, make_absolute_path, redact_url


def plan_map_outputs(options: PredictOptions, paths: Sequence[str]) -> list[str]:
    """Return the URL of each image's map, or raise InputError if one may not be written.

    A map has its image's path relative to the directory that contains all `options.sources`, and
    the suffix .tif. Where two images differ only in their suffixes, .tif is appended to them.
    """
    assert options.maps
    directory = make_absolute_path(options.maps)
    check_output_location(directory)
    if os.path.isfile(directory):
        raise InputError(f"--maps {directory} is a file. Give a directory.")
    urls = [join_path(directory, name) for name in _get_map_names(options.sources, paths)]
    files = [file for path in paths for file in list_files(path)]
    inputs = set(map(_identify_file, [*files, *map(make_absolute_path, options.get_input_paths())]))
    for url, exists in zip(urls, map_requests(path_exists, urls), strict=True):
        if exists and _identify_file(url) in inputs:
            raise InputError(
                f"The map {redact_url(url)} would replace an input. Give --maps a directory "
                "outside those of the images."
            )
        if exists and not (options.force or is_unmodified_output(url, MAP_PRODUCER)):
            raise InputError(
                f"{redact_url(url)} exists, and was edited or not written by dsc as a map. Choose "
                "another directory for --maps, or add --force."
            )
    return urls


def _get_map_names(sources: Sequence[str], paths: Sequence[str]) -> list[str]:
    locations = [_split_location(path) for path in paths]
    given = {tuple(_split_location(make_absolute_path(source))) for source in sources}
    ancestors = {tuple(parts[:depth]) for parts in locations for depth in range(len(parts))}
    roots = [*(given & ancestors), *(tuple(parts[:-1]) for parts in locations)]
    start = len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*roots, strict=False))))
    names = ["/".join(parts[start:]) for parts in locations]
    stems = [posixpath.splitext(name)[0] or "map" for name in names]
    stem_counts = Counter(map(_fold_name, stems))
    map_names = [
        f"{stem if stem_counts[_fold_name(stem)] == 1 else name}.tif"
        for stem, name in zip(stems, names, strict=True)
    ]
    name, count = Counter(map(_fold_name, map_names)).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} images would share the map {name!r}. Rename all but one.")
    return map_names


def _split_location(path: str) -> list[str]:
    """Return the components of a path or URL, without credentials or a list of channels."""
    path = remove_channels(path)
    # A chained URL such as zip://member::archive names the outer file last.
    links = reversed(redact_url(path).split("::")) if is_url(path) else [path.replace(os.sep, "/")]
    parts = (part for link in links for part in link.split("://", 1)[-1].split("/"))
    return [part for part in parts if part not in ("", ".", "..")]


def _fold_name(name: str) -> str:
    """Ignore case and Unicode form, as some file systems do."""
    return unicodedata.normalize("NFC", name).casefold()


def _identify_file(path: str) -> object:
    """Return a value that is equal for all names of one file."""
    if is_url(path) or not os.path.exists(path):
        return redact_url(path)
    file_stat = os.stat(path)
    return file_stat.st_dev, file_stat.st_ino
