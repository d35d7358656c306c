"""Image sources (paths, URLs, bytes and arrays), and reading their content."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from dsc import limits
from dsc.datasets.listing import find_images
from dsc.datasets.npz import read_array_item
from dsc.datasets.tables.options import INFERRED, InputOptions
from dsc.errors import InputError
from dsc.imaging.arrays import is_encoded_image, read_encoded_image
from dsc.imaging.decoding import (
    FULL_SIZE,
    UnreadableFileError,
    decode_image,
    get_image_size,
    normalize_array,
    open_array,
    open_file,
    read_image_bytes,
)
from dsc.imaging.gdal import is_gdal_raster
from dsc.imaging.normalization import PER_IMAGE, Normalization
from dsc.imaging.raster import Raster
from dsc.imaging.tiles.grid import Tile
from dsc.imaging.tiles.windows import read_whole_image
from dsc.storage.compound_paths import expand_channels, parse_array_item
from dsc.storage.files import path_exists
from dsc.storage.urls import make_absolute_path, redact_url, remove_credentials
from dsc.types import Array

Source = Any  # a str, a file's bytes, or anything that `open_array` takes


class SkippedImage(NamedTuple):
    """An unreadable image."""

    path: str
    reason: str


class ImageContent(NamedTuple):
    """The content of an image source."""

    key: str  # the content hash, which is the cache key
    data: Any  # a file's bytes, or a Raster

    def decode_pixels(self, max_image_size: int, normalization: Normalization = PER_IMAGE) -> Array:
        """Decode to at most `max_image_size` pixels a side.

        A model's input needs the model's `normalization`.
        """
        return (decode_image if isinstance(self.data, bytes) else normalize_array)(
            self.data, max_image_size, normalization
        )

    def get_longest_side(self) -> int:
        """Return the longest side in pixels, at the stored resolution."""
        dimensions = (
            get_image_size(self.data)
            if isinstance(self.data, bytes)
            else self.data.values.shape[:2]
        )
        return int(max(dimensions))

    def open_image(self, max_image_size: int = FULL_SIZE) -> Array | Raster:
        """Return the result of `open_file`, or the raster."""
        return open_file(self.data, max_image_size) if isinstance(self.data, bytes) else self.data


def convert_to_sources(images: Any, options: InputOptions = INFERRED) -> list[Source]:
    """Convert a sequence of paths or arrays, or one file, directory or table, to sources."""
    if isinstance(images, str | os.PathLike):
        return list(find_images([os.fspath(images)], options, unique=False))
    if is_encoded_image(images):
        images = [images]
    if not isinstance(images, Iterable):
        raise InputError(f"Give a list of paths or arrays, not one {type(images).__name__}.")
    images = _unwrap_column(images)
    is_numeric = isinstance(images, np.ndarray) and images.dtype.kind in "biuf"
    # A stack of images three or four pixels wide is far less likely than one colour image.
    if is_numeric and len(shape := cast(Array, images).shape) < 3 + (shape[-1] in (3, 4)):
        raise InputError(
            f"An array of shape {shape} is not a stack of images. Put a single image in a list, "
            "and give rows of pixels their height and width."
        )
    return [_convert_source(image) for image in images]


def _convert_source(image: Any) -> Source:
    """Make a path absolute, and read a file object, which cannot be sent to a worker."""
    if isinstance(image, str | os.PathLike):
        return make_absolute_path(str(image))
    return read_encoded_image(image) if is_encoded_image(image) else image


def _unwrap_column(images: Any) -> Any:
    """Return the column of a one-column table, which is how scikit-learn passes paths."""
    if is_table := hasattr(images, "columns"):  # of pandas or polars, neither being imported here
        images = np.asarray(images)
    if not (isinstance(images, np.ndarray) and images.ndim == 2):
        return images
    if images.dtype.kind in "OSU" and images.shape[1] == 1:
        return images[:, 0]
    if is_table or images.dtype.kind in "SU":
        raise InputError(
            f"A table of images has one column, of paths or arrays; this one has {images.shape[1]} "
            f"of {images.dtype}. Select the column of paths."
        )
    return images


def read_source(source: Source, expected_key: str | None = None) -> ImageContent:
    """Read `source`. Raise UnreadableFileError on failure, or if its key is not `expected_key`."""
    if isinstance(source, str) and (item := parse_array_item(source)):
        source = Raster(read_array_item(*item))
    elif isinstance(source, str) and (expand_channels(source) or is_gdal_raster(source)):
        source = read_whole_image(source)
    if isinstance(source, str | bytes):
        data = read_image_bytes(source) if isinstance(source, str) else source
        content = ImageContent(hashlib.sha256(data).hexdigest()[:32], data)
    else:
        # Two PIL images can hold the same numbers under different palettes or rotations.
        image = open_array(source)
        raster = image if isinstance(image, Raster) else Raster(image)
        content = ImageContent(hash_image(raster), raster)
    if expected_key and content.key != expected_key:
        raise UnreadableFileError("it changed while it was being used")
    return content


def hash_image(image: Array | Raster) -> str:
    """Hash the values of `image`, and a raster's metadata."""
    array = image.values if isinstance(image, Raster) else image
    header = f"{array.dtype}{array.shape}".encode()
    if isinstance(image, Raster):
        header += image.serialize_metadata()
    return hashlib.sha256(header + array.tobytes()).hexdigest()[:32]


def format_source_name(source: Source, index: int) -> str:
    """Format `source`, which is at `index`, for a message."""
    if isinstance(source, Tile):
        return f"{redact_url(source.path)} at x={source.x}, y={source.y}"
    return redact_url(source) if isinstance(source, str) else f"image {index}"


def format_csv_path(source: Source, index: int) -> str:
    """Format `source` for a `path` column, keeping a URL's non-secret query parameters."""
    return (
        remove_credentials(source) if isinstance(source, str) else format_source_name(source, index)
    )


def sample_sources_evenly(sources: Sequence[Source], max_count: int) -> list[Source]:
    """Return at most `max_count` evenly spaced sources."""
    return [sources[i] for i in range(0, len(sources), len(sources) // max_count + 1)]


def iter_probe_paths(sources: Sequence[Source]) -> Iterable[str]:
    """Yield at most one existing path, with which workers verify access to the images."""
    for source in sample_sources_evenly(sources, 20):
        if isinstance(source, str | Tile) and path_exists(path := os.fspath(source)):
            yield path
            return


def check_skipped(skipped: list[SkippedImage], total_count: int, skipped_count: int = 0) -> None:
    """Raise InputError if too many of `total_count` images are unreadable.

    `skipped_count` is the number of unreadable images, if `skipped` holds only the first few.
    """
    skipped_count = skipped_count or len(skipped)
    if skipped_count == total_count or skipped_count > max(
        limits.MAX_SKIPPED_FRACTION * total_count, 2
    ):
        examples = "; ".join(f"{path}: {reason}" for path, reason in skipped[:5])
        raise InputError(
            f"{skipped_count:,} of {total_count:,} images cannot be read, and the most that may be "
            f"skipped is {limits.MAX_SKIPPED_FRACTION:.0%}. Mend or remove them: {examples}"
        )
