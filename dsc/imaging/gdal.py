"""Rasters that only GDAL reads, through rasterio, which is in the `geo` extra."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import numpy as np

from dsc.imaging.decoders import import_extra
from dsc.imaging.formats import EXTENSIONS, HEAD_BYTES, detect_format
from dsc.imaging.raster import Raster, check_image_size
from dsc.storage.files import read_head
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import get_suffix
from dsc.types import Array

# These are looked for in directories. A mosaic such as a .vrt would repeat its sibling files.
GDAL_EXTENSIONS = frozenset({".img", ".bil", ".bip", ".bsq", ".asc", ".ntf", ".nitf", ".hgt"})


def has_rasterio() -> bool:
    return find_spec("rasterio") is not None


def is_gdal_raster(path: str) -> bool:
    """Return whether `path` is a local raster that GDAL reads and no built-in decoder does."""
    if get_suffix(path) in EXTENSIONS or not (os.path.isfile(path) and has_rasterio()):
        return False
    try:
        if detect_format(read_head(path, HEAD_BYTES)):
            return False
        with open_gdal_dataset(path) as dataset:
            return bool(dataset.count)
    except UnreadableFileError:
        return False


@contextmanager
def open_gdal_dataset(file: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Yield the result of `rasterio.open`. Raises UnreadableFileError, also within the block."""
    rasterio = import_extra("rasterio", "geo")
    # `catch_warnings` is not thread-safe.
    warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
    try:
        with rasterio.open(file, *args, **kwargs) as dataset:
            yield dataset
    except rasterio.errors.RasterioError as error:
        raise UnreadableFileError(f"GDAL cannot read it: {error.__cause__ or error}") from None


def read_gdal_window(dataset: Any, apply_palette: bool, rows: slice, columns: slice) -> Raster:
    """Read a window of a rasterio `dataset` in physical units, with NaN for missing data."""
    check_image_size(columns.stop - columns.start, rows.stop - rows.start, dataset.count)
    window = (rows.start, rows.stop), (columns.start, columns.stop)
    try:
        bands = [dataset.read(index, window=window, masked=True) for index in dataset.indexes]
    except OSError as error:
        raise UnreadableFileError(f"GDAL cannot read it: {error.__cause__ or error}") from None
    values: Array = np.ma.stack(bands, axis=2)
    roles = [role.name for role in dataset.colorinterp]
    if apply_palette and roles == ["palette"]:
        colours = np.array(list(dataset.colormap(1).values()), np.uint8)[:, :3]
        return Raster(colours.take(bands[0].data, 0, mode="clip"), mask=_get_mask(bands[0]))
    is_rescaled = any(scale != 1 for scale in dataset.scales)
    dtype = np.result_type(values, np.float32)
    if is_rescaled or any(dataset.offsets):
        values = (values * np.array(dataset.scales) + np.array(dataset.offsets)).astype(dtype)
    missing = np.ma.getmaskarray(values)
    if (missing != missing[..., :1]).any() and roles[-1] != "alpha":
        values = np.ma.filled(values.astype(dtype), np.nan)
    names = dataset.descriptions
    has_unique_names = len({name.casefold() for name in names if name}) == len(names) > 1
    return Raster(
        np.ma.getdata(values),
        alpha=roles[-1] == "alpha",
        channel_names=names if has_unique_names else (),
        mask=_get_mask(values[..., 0]),
        is_rescaled=is_rescaled,
    )


def _get_mask(band: Array) -> Array | None:
    return np.ma.getmaskarray(band) if np.ma.is_masked(band) else None
