"""The entry points that list a source's images, with labels or without."""

import os
import unicodedata
from collections.abc import Collection, Sequence
from itertools import chain, islice

from dsc import limits
from dsc.datasets.directories.ambiguity import suggest_channel_pattern
from dsc.datasets.directories.pattern import apply_pattern
from dsc.datasets.directories.walk import FileTree, is_image, iter_images
from dsc.datasets.directory_readers import LAYOUT_ADVICE, ONE_CLASS_ADVICE
from dsc.datasets.manifest import Manifest
from dsc.datasets.npz import list_array_items
from dsc.datasets.path_list import PathList
from dsc.datasets.readers import find_similar_classes, read_labelled_split, read_request
from dsc.datasets.request import ReadRequest
from dsc.datasets.table_reader import add_paths, has_image_paths
from dsc.datasets.tables.formats.opening import TABLE_SUFFIXES
from dsc.datasets.tables.header import is_image_name
from dsc.datasets.tables.options import INFERRED, InputOptions
from dsc.errors import InputError
from dsc.imaging.gdal import is_gdal_raster
from dsc.storage import archives
from dsc.storage.files import get_file_info
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import (
    format_count,
    format_truncated_list,
    get_suffix,
    is_url,
    make_absolute_path,
    redact_url,
)

_UNSUPPORTED_ARCHIVES = {".tar", ".gz", ".tgz", ".bz2", ".xz", ".7z", ".rar"}
_CHANNEL_SAMPLE_SIZE = 1000  # paths in which to look for channel markers


def list_labelled_images(
    source: str, options: InputOptions = INFERRED, *, known: Collection[str] = ()
) -> Manifest:
    """List the training images of `source`, or its test images if given the `known` classes."""
    source, is_directory = locate_source(source)
    if not is_directory:
        if is_image(source):
            raise InputError(f"{redact_url(source)} is a single image. {LAYOUT_ADVICE}")
        _check_archive_format(source)
    unicode_forms = {unicodedata.normalize(form, name) for name in known for form in ("NFC", "NFD")}

    def read_split(split: str) -> Manifest:
        return read_request(
            ReadRequest(source, is_directory, options, split, {*known, *unicode_forms})
        )

    with archives.name_encoding.set(options.encoding):
        manifest = read_labelled_split(source, read_split, known)
        if is_directory:
            manifest = manifest.add_messages(archives.get_encoding_warnings(source))
    classes = sorted(set(manifest.labels))
    summary = (
        f"{redact_url(source)} has images of {format_count(len(classes), 'class')} "
        f"({format_truncated_list(classes)})"
    )
    if len(classes) < options.min_class_count and not known:
        raise InputError(
            f"{summary}, and at least 2 are needed. Add another class. {ONE_CLASS_ADVICE}"
        )
    if len(classes) > limits.MAX_CLASSES:
        raise InputError(
            f"{summary}; the limit is {limits.MAX_CLASSES:,}. Check that these are the labels, or "
            "merge some."
        )
    if similar := find_similar_classes(classes):
        warning = f"These look alike but are separate classes: {format_truncated_list(similar, 6)}."
        return manifest.add_messages([warning])
    return manifest


def list_unlabelled_images(sources: Sequence[str], options: InputOptions = INFERRED) -> Manifest:
    """Return the result of `find_images` in memory."""
    images = find_images(sources, options)
    return Manifest(list(images), notes=images.notes, remarks=images.remarks)


def find_images(
    sources: Sequence[str], options: InputOptions = INFERRED, *, unique: bool = True
) -> PathList:
    """List any mix of images, directories, archives and tables in order, once each if `unique`."""
    images, skipped = PathList(unique), FileTree()
    # A shell glob such as photos/* also expands to notes and archives.
    is_glob = len(sources) > 1 and any(map(is_image_name, map(os.fspath, sources)))
    for argument in sources:
        source, is_directory = locate_source(argument)
        name = os.path.basename(redact_url(make_absolute_path(argument)))
        if len(sources) > 1 and name.startswith("._"):
            skipped.ignored.append(name)
        elif is_directory and not (is_glob and get_suffix(name) == ".zip"):
            with archives.name_encoding.set(options.encoding):
                images.add_sorted(iter_images(source, skipped))
                images.notes += archives.get_encoding_warnings(source)
        elif not is_directory and (is_image(source) or (not is_glob and _is_scene(source))):
            images.add(source)
        elif get_suffix(source) == ".npz" and not is_glob:
            images.extend(chain.from_iterable(list_array_items(source).values()))
        elif get_suffix(source) in (".csv", ".tsv"):
            add_paths(images, source, options)
        elif len(sources) == 1:
            _check_archive_format(source)
            try:
                add_paths(images, source, options)
            except InputError as error:
                reason = "This file is not an image, so it was read as a table."
                raise InputError(f"{reason} {error}") from None
        elif (
            not is_glob
            and get_suffix(source) in TABLE_SUFFIXES
            and has_image_paths(source, options)
        ):
            add_paths(images, source, options)
        else:
            skipped.ignored.append(name)
    images.notes = skipped.get_warnings() + images.notes
    if not images:
        summary = f"No images found in {format_truncated_list(sources) or 'an empty list'}."
        advice = "Give image files, directories of images, or a CSV with a path column."
        raise InputError(" ".join([summary, *images.notes, advice]))
    if options.pattern:
        manifest = Manifest(list(images), notes=images.notes, remarks=images.remarks)
        manifest, images = apply_pattern(manifest, options.pattern), PathList(unique)
        images.extend(manifest.paths)
        images.notes, images.remarks = manifest.notes, manifest.remarks
    else:
        images.notes += suggest_channel_pattern(list(islice(images, _CHANNEL_SAMPLE_SIZE)))[0]
    return images


def _is_scene(source: str) -> bool:
    """Return whether GDAL reads `source` as a raster, which it would also do for some tables."""
    return get_suffix(source) not in TABLE_SUFFIXES and is_gdal_raster(source)


def locate_source(source: str) -> tuple[str, bool]:
    """Return the absolute form of `source`, and whether it is a directory or a ZIP file."""
    if not os.fspath(source):
        raise InputError("The path of the images is empty. Type . for the current directory.")
    source = make_absolute_path(source)
    try:
        kind = get_file_info(source)[0]
    except UnreadableFileError as reason:
        raise InputError(f"Cannot read {redact_url(source)}: {reason}.") from None
    if kind != "file" or get_suffix(source) != ".zip":
        return source, kind == "directory"
    if archives.split_archive_path(source):
        raise InputError(
            f"{redact_url(source)} is an archive within another. Unpack the outer one."
        )
    return f"zip://::{source}" if is_url(source) else source, True


def _check_archive_format(source: str) -> None:
    if get_suffix(source) in _UNSUPPORTED_ARCHIVES:
        raise InputError(f"{redact_url(source)} is an archive. Unpack it, and give the directory.")
