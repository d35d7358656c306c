"""Windowed reads at full resolution. For a TIFF, only the required strips or tiles are read."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import replace
from functools import partial
from io import BytesIO
from typing import IO, Any, NamedTuple

import numpy as np
from PIL import Image
lazy from tifffile.zarr import zarr_selection

from dsc import limits
from dsc.imaging.conversion import apply_orientation, get_exif_orientation
from dsc.imaging.decoding import (
    get_image_size,
    open_array,
    open_decoder,
    open_file,
    read_image_bytes,
)
from dsc.imaging.formats import HEAD_BYTES, detect_format
from dsc.imaging.gdal import has_rasterio, is_gdal_raster, open_gdal_dataset, read_gdal_window
from dsc.imaging.raster import Raster, check_image_size
from dsc.imaging.tiles.ranges import open_range_reader
from dsc.storage.compound_paths import expand_channels
from dsc.storage.files import read_head
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array
lazy from dsc.imaging.tiff import find_image, has_supported_photometric, open_tiff

_MIN_STRIP_VALUES, _MAX_STRIP_VALUES = 2**22, 2**26
_MAX_WHOLE_JPEG2000_PIXELS = 2**22  # GDAL, if it is installed, reads larger files by window


class ImageExtent(NamedTuple):
    width: int
    height: int
    depth: int  # values in a pixel: its bands, times the planes of a stack
    segment: tuple[int, int]  # the width and height of the smallest decodable unit


class WindowReader(NamedTuple):
    extent: ImageExtent
    read: Callable[[slice, slice], Raster]  # takes a row slice and a column slice

    def read_padded(self, rows: slice, columns: slice) -> Raster:
        """Read a window that may extend beyond the image, which is mirrored at its edges."""
        row_indices = _mirror_indices(rows, self.extent.height)
        column_indices = _mirror_indices(columns, self.extent.width)
        top, left = int(row_indices.min()), int(column_indices.min())
        raster = self.read(
            slice(top, int(row_indices.max()) + 1), slice(left, int(column_indices.max()) + 1)
        )
        if raster.values.shape[:2] == (len(row_indices), len(column_indices)) and (
            (top, left) == (rows.start, columns.start)
        ):
            return raster
        raster = raster.select_pixels(row_indices - top, slice(None))
        return raster.select_pixels(slice(None), column_indices - left)

    def iterate_strips(self) -> Iterator[tuple[int, Raster]]:
        """Yield the first row and the raster of each full-width strip, from the top."""
        width, height, depth, (_, segment_height) = self.extent
        row_count = math.ceil(_MIN_STRIP_VALUES / (width * depth * segment_height)) * segment_height
        row_count = max(min(row_count, _MAX_STRIP_VALUES // (width * depth)), 1)
        for top in range(0, height, row_count):
            yield top, self.read(slice(top, min(top + row_count, height)), slice(0, width))


def _mirror_indices(window: slice, length: int) -> Array:
    indices = np.arange(window.start, window.stop) % (2 * length)
    return np.minimum(indices, 2 * length - 1 - indices)


@contextmanager
def open_window_reader(
    source: Any, apply_metadata: bool = True, apply_palette: bool = True
) -> Iterator[WindowReader]:
    """Yield a reader for an image, parsing only its header.

    `source` is a path, which may list channels, a file's bytes, or an input of `open_array`.
    Without `apply_palette`, palette indices and transparency are read as they are stored. Both
    opening and reading raise UnreadableFileError.
    """
    with ExitStack() as exit_stack:
        create_reader = partial(_create_file_reader, exit_stack, apply_metadata, apply_palette)
        if isinstance(source, bytes):
            yield _create_full_image_reader(source, apply_metadata, apply_palette)
        elif not isinstance(source, str):
            raster = _convert_to_raster(open_array(source))
            height, width, depth = raster.values.shape
            yield WindowReader(ImageExtent(width, height, depth, (1, 1)), raster.select_pixels)
        elif files := expand_channels(source):
            yield _create_channel_reader(_map_channels(create_reader, files))
        else:
            yield create_reader(source)


def read_whole_image(path: str) -> Raster:
    """Read a GDAL raster, or a path that lists channels. Raises UnreadableFileError."""
    if files := expand_channels(path):
        return _stack_channels(_map_channels(read_whole_image, files))
    if not is_gdal_raster(path):
        return _convert_to_raster(open_file(read_image_bytes(path)))
    with open_window_reader(path) as image:
        return image.read(slice(0, image.extent.height), slice(0, image.extent.width))


def _convert_to_raster(image: Array | Raster) -> Raster:
    return image if isinstance(image, Raster) else Raster(image)


def _map_channels[T, R](function: Callable[[T], R], channels: dict[str, T]) -> dict[str, R]:
    """Apply `function` to each value, and name the channel in an UnreadableFileError."""
    results = {}
    for channel, value in channels.items():
        try:
            results[channel] = function(value)
        except UnreadableFileError as reason:
            raise UnreadableFileError(f"channel {channel}: {reason}") from None
    return results


def _stack_channels(rasters: dict[str, Raster]) -> Raster:
    bands: list[Array] = []
    for channel, raster in rasters.items():
        values = raster.values
        if values.shape[2] == 3 and values.dtype == np.uint8:  # grey or pseudocolour, saved as RGB
            values = values.max(axis=2, keepdims=True)
        if values.shape[2] != 1 or (bands and values.shape != bands[0].shape):
            expected_shape = (*(bands[0] if bands else values).shape[:2], 1)
            raise UnreadableFileError(
                f"channel {channel} has shape {values.shape}, not {expected_shape}"
            )
        if raster.nodata is not None or raster.mask is not None:
            is_nodata = raster.get_nodata_mask().all(axis=2, keepdims=True)
            values = np.where(is_nodata, np.float32("nan"), values)
        bands.append(values)
    return Raster(np.concatenate(bands, axis=2), alpha=False, channel_names=tuple(rasters))


def _create_channel_reader(readers: dict[str, WindowReader]) -> WindowReader:
    extents = [reader.extent for reader in readers.values()]
    width, height = extents[0][:2]
    for channel, extent in zip(readers, extents, strict=True):
        if extent[:2] != (width, height):
            raise UnreadableFileError(
                f"channel {channel} has {extent.width}×{extent.height} pixels, not {width}×{height}"
            )

    def read(rows: slice, columns: slice) -> Raster:
        return _stack_channels(_map_channels(lambda reader: reader.read(rows, columns), readers))

    segment = max((extent.segment for extent in extents), key=math.prod)
    return WindowReader(ImageExtent(width, height, len(readers), segment), read)


def _create_file_reader(
    exit_stack: ExitStack, apply_metadata: bool, apply_palette: bool, path: str
) -> WindowReader:
    image_format = detect_format(head := read_head(path, HEAD_BYTES))
    if image_format == "Tiff" and (
        reader := _create_tiff_reader(path, head, exit_stack, apply_metadata, apply_palette)
    ):
        return reader
    is_local_jpeg2000 = image_format == "Jpeg2K" and os.path.isfile(path) and has_rasterio()
    if is_local_jpeg2000 or is_gdal_raster(path):
        dataset = exit_stack.enter_context(open_gdal_dataset(path))
        if not is_local_jpeg2000 or math.prod(dataset.shape) > _MAX_WHOLE_JPEG2000_PIXELS:
            segment = dataset.block_shapes[0][::-1]
            extent = ImageExtent(dataset.width, dataset.height, dataset.count, segment)
            return WindowReader(extent, partial(read_gdal_window, dataset, apply_palette))
    return _create_full_image_reader(read_image_bytes(path), apply_metadata, apply_palette)


def _create_full_image_reader(
    data: bytes, apply_metadata: bool, apply_palette: bool
) -> WindowReader:
    """Create a reader that decodes the entire image at the first read."""
    size = get_image_size(data, apply_metadata)
    decoded: list[Raster | UnreadableFileError] = []  # caches the result or the error

    def read(rows: slice, columns: slice) -> Raster:
        if not decoded:
            try:
                raster = None if apply_palette else _decode_stored_values(data)
                decoded.append(
                    raster or _convert_to_raster(open_file(data, apply_metadata=apply_metadata))
                )
            except UnreadableFileError as error:
                decoded.append(error)
        if isinstance(result := decoded[0], UnreadableFileError):
            raise result
        return result.select_pixels(rows, columns)

    _check_segment_size(*size, 1)
    return WindowReader(ImageExtent(*size, 1, size), read)


def _decode_stored_values(data: bytes) -> Raster | None:
    """Return the stored values of an image with a palette or transparency, and None otherwise."""
    if detect_format(data) not in ("Png", "Gif", "Bmp", "WebP"):
        return None
    with open_decoder(data), Image.open(BytesIO(data)) as image:
        if image.mode not in ("P", "LA", "RGBA"):
            return None
        return Raster(apply_orientation(np.asarray(image), get_exif_orientation(image.getexif)))


def _create_tiff_reader(
    path: str, head: bytes, exit_stack: ExitStack, apply_metadata: bool, apply_palette: bool
) -> WindowReader | None:
    """Create a reader, or return None if the TIFF needs reorientation or colour conversion."""
    file = exit_stack.enter_context(open_range_reader(path))

    def open_selector(series: Any) -> Callable[[Any], Any]:
        store = exit_stack.enter_context(series.aszarr(level=0, maxworkers=1))
        return partial(zarr_selection, store, close=False)

    with _decode_ranges(file, head):
        image = find_image(exit_stack.enter_context(open_tiff(file)), apply_metadata)
        image = replace(image, has_palette=image.has_palette and apply_palette)
        first, page, (width, height) = image.series[0], image.page, image.size
        if page.tags.valueof("Orientation", 1) != 1 or not has_supported_photometric(page):
            return None
        depth = math.prod(image.shape) // (width * height)
        selectors: list[Callable[[Any], Any]]
        # Uncompressed data often comes as one strip, of which any part can still be read.
        if len(image.series) == 1 and first.dataoffset is not None and os.path.isfile(path):
            stored_dtype = np.dtype(first.dtype).newbyteorder(page.parent.byteorder)
            memmap_args: Any = stored_dtype, "r", first.dataoffset, first.shape
            selectors, segment = (
                [lambda selection: np.array(np.memmap(path, *memmap_args)[selection])],
                (1, 1),
            )
        else:
            selectors = [open_selector(series) for series in image.series]
            strip = width, min(page.rowsperstrip, height)
            segment = (page.tilewidth, page.tilelength) if page.is_tiled else strip
            _check_segment_size(*segment, page.samplesperpixel)
        select_mask = image.mask_series and open_selector(image.mask_series)

    def read(rows: slice, columns: slice) -> Raster:
        check_image_size(columns.stop - columns.start, rows.stop - rows.start, depth)
        selection = image.get_selection(rows, columns)
        with _decode_ranges(file, head):
            arrays = [select(selection) for select in selectors]
            return image.create_raster(arrays, select_mask and select_mask((rows, columns)))

    return WindowReader(ImageExtent(width, height, depth, segment), read)


@contextmanager
def _decode_ranges(file: IO[bytes], head: bytes) -> Iterator[None]:
    """Like `open_decoder`, but re-raise a read error that tifffile took for the last page."""
    previous_error = getattr(file, "read_error", None)
    try:
        with open_decoder(head):
            yield
    finally:
        if (error := getattr(file, "read_error", None)) and error is not previous_error:
            raise error


def _check_segment_size(width: int, height: int, samples_per_pixel: int) -> None:
    if (
        width * height > limits.MAX_PIXELS
        or width * height * samples_per_pixel > limits.MAX_IMAGE_VALUES
    ):
        raise UnreadableFileError(
            f"{limits.describe_pixel_limit(width, height)}: save it as a tiled TIFF"
        )
