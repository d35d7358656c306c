"""Listing of the images that regions label, and pairing of each image with its file of regions."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from dsc.datasets.directories.masks import find_masks, get_pair_key
from dsc.datasets.directories.names import get_stem
from dsc.datasets.directories.pattern import apply_pattern
from dsc.datasets.directories.walk import FileTree, is_image, iter_files, scan_tree
from dsc.datasets.listing import list_unlabelled_images, locate_source
from dsc.datasets.manifest import LabelRecord, Manifest
from dsc.datasets.readers import select_split
from dsc.datasets.sources import format_source_name
from dsc.datasets.tables.options import InputOptions
from dsc.errors import InputError
from dsc.storage.compound_paths import list_files, remove_channels
from dsc.storage.urls import format_truncated_list, get_suffix, redact_url

LAYER_SUFFIXES = ".geojson", ".json", ".gpkg", ".shp", ".fgb"
_NAME_COLUMN = "name"


def list_region_files(directory: str) -> dict[str, str]:
    """Return the vector layers under `directory`, or else the images, by their relative names."""
    files = dict(sorted(iter_files(directory, FileTree())))
    layers = {name: path for name, path in files.items() if get_suffix(name) in LAYER_SUFFIXES}
    images = {name: path for name, path in files.items() if name not in layers and is_image(path)}
    # Masks often come with a JSON file of metadata.
    has_only_json = all(get_suffix(name) == ".json" for name in layers)
    return images if has_only_json and 2 * len(layers) < len(images) else layers or images


def list_scenes(
    source: str, regions: str, options: InputOptions, is_test: bool
) -> tuple[Manifest, list[str]]:
    """List the images of `source`, without the masks at `regions`, and their relative names.

    Of a directory that has splits, take the training split, or if `is_test` a held-out one.
    """
    source, is_directory = locate_source(source)
    if not is_directory:
        manifest = list_unlabelled_images([source], options)
        return create_unlabelled_manifest(manifest.paths), get_relative_names(manifest.paths)
    tree = scan_tree(source)
    if regions != source:
        prefix = f"{regions}/"
        masks = {name for name, path in tree.images.items() if f"{path}/".startswith(prefix)}
        masks = masks if len(masks) < len(tree.images) else set()
    else:
        masks = find_masks(list(tree.images), tree.images.__getitem__)
    if not (names := [name for name in tree.images if name not in masks]):
        raise InputError(f"No images found in {redact_url(source)}.")
    manifest = create_unlabelled_manifest([tree.images[name] for name in names])
    manifest.columns[_NAME_COLUMN] = names
    manifest = apply_pattern(manifest, options.pattern or "**", names)  # also finds the splits
    held_out_split = "test" if "test" in manifest.splits else "val"
    manifest = select_split(manifest, held_out_split if is_test else "train", source)
    return manifest, manifest.columns.pop(_NAME_COLUMN)


def get_relative_names(sources: list[Any]) -> list[str]:
    """Return the names of `sources`, relative to the directory that contains them all."""
    names = [format_source_name(*pair[::-1]).replace(os.sep, "/") for pair in enumerate(sources)]
    first, last = min(names, default=""), max(names, default="")
    ends = (separator.end() for separator in re.finditer("/", first))
    start = max((end for end in ends if last.startswith(first[:end])), default=0)
    return [name[start:] for name in names]


def create_unlabelled_manifest(sources: list[Any]) -> Manifest:
    return Manifest(sources, [LabelRecord.from_label("")] * len(sources))


def pair_files(paths: list[str], names: list[str], files: Mapping[str, str]) -> list[str | None]:
    """Return the one of `files` that has each image's relative directory and stem, or None.

    Failing that, affixes such as `_mask` are ignored. `files` maps relative names to paths.
    """
    image_files = {file for path in paths for file in list_files(path)}
    files_by_stem, files_by_key = defaultdict(list), defaultdict(list)
    for name, path in files.items():
        if path not in image_files:
            directory = name.rpartition("/")[0]
            files_by_stem[directory, get_stem(name)].append(path)
            files_by_key[directory, get_pair_key(name)].append(path)
    pairs: list[str | None] = []
    for path, name in zip(paths, names, strict=True):
        file_name = remove_channels(redact_url(path).replace(os.sep, "/")).rpartition("/")[2]
        directory = name.rpartition("/")[0]
        matches = (
            files_by_stem[directory, get_stem(file_name)]
            or files_by_stem[directory, file_name]
            or files_by_key[directory, get_pair_key(file_name)]
        )
        if len(matches) > 1:
            raise InputError(
                f"{redact_url(path)} has several files of regions: "
                f"{format_truncated_list(matches)}. Merge them, or keep one."
            )
        pairs.append(matches[0] if matches else None)
    return pairs
