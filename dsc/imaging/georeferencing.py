"""The georeferencing of an image, held as the GeoTIFF tags that its map receives."""

import os
from dataclasses import dataclass
from io import BytesIO
from typing import IO, Any

import numpy as np
lazy import tifffile

from dsc.imaging.decoding import open_decoder
from dsc.imaging.formats import HEAD_BYTES, detect_format
from dsc.imaging.gdal import has_rasterio, open_gdal_dataset
from dsc.imaging.tiles.ranges import open_range_reader
from dsc.storage.compound_paths import list_files, parse_array_item
from dsc.storage.files import read_head
from dsc.types import Array

_PIXEL_SCALE, _TIE_POINTS, _MATRIX, _GEO_KEYS = 33550, 33922, 34264, 34735
# Then the keys' numbers and strings, and the rational polynomial coefficients.
_TAG_CODES = _PIXEL_SCALE, _TIE_POINTS, _MATRIX, _GEO_KEYS, 34736, 34737, 50844
_MODEL_TYPE_KEY, _RASTER_TYPE_KEY, _GEOGRAPHIC_CRS_KEY, _PROJECTED_CRS_KEY = 1024, 1025, 2048, 3072
_GEOGRAPHIC_MODEL, _PIXEL_IS_POINT, _USER_DEFINED = 2, 2, 32767


@dataclass(frozen=True)
class Georeference:
    """GeoTIFF tags as tifffile's `extratags`: (code, data type, count, value)."""

    tags: tuple[Any, ...] = ()

    @property
    def transform(self) -> Array | None:
        """The 3 × 3 matrix from (column, row, 1) to (x, y, 1), or None if there is none."""
        values = {code: value for code, _, _, value in self.tags}
        if _MATRIX in values:
            matrix = np.reshape(values[_MATRIX], (4, 4))[np.ix_([0, 1, 3], [0, 1, 3])]
        elif _PIXEL_SCALE in values and _TIE_POINTS in values:
            column, row, _, x, y, *_ = values[_TIE_POINTS]
            dx, dy, *_ = values[_PIXEL_SCALE]
            matrix = np.array([[dx, 0, x - column * dx], [0, -dy, y + row * dy], [0, 0, 1]])
        else:
            return None
        if self._get_key(_RASTER_TYPE_KEY) == _PIXEL_IS_POINT:
            matrix[:, 2] = matrix @ (-0.5, -0.5, 1)
        return matrix if abs(np.linalg.det(matrix)) > 0 else None

    @property
    def epsg_code(self) -> int | None:
        is_geographic = self._get_key(_MODEL_TYPE_KEY) == _GEOGRAPHIC_MODEL
        code = self._get_key(_GEOGRAPHIC_CRS_KEY if is_geographic else _PROJECTED_CRS_KEY)
        return code if code != _USER_DEFINED else None

    def read_crs(self) -> str | None:
        """Return the coordinate system as "EPSG:n" or, through the `geo` extra, as WKT."""
        if self.epsg_code:
            return f"EPSG:{self.epsg_code}"
        if not self._get_key(_MODEL_TYPE_KEY):
            return None
        tifffile.imwrite(file := BytesIO(), np.zeros((1, 1), np.uint8), extratags=self.tags)
        with open_gdal_dataset(BytesIO(file.getvalue())) as dataset:
            return dataset.crs.to_wkt() if dataset.crs else None

    def _get_key(self, key: int) -> int | None:
        directory = next((value for code, _, _, value in self.tags if code == _GEO_KEYS), ())
        return dict(zip(directory[4::4], directory[7::4], strict=False)).get(key)


def read_georeference(source: Any) -> Georeference:
    """Return the georeferencing of an image source, empty if it has none.

    That of a sidecar file, or of a format other than TIFF, requires the `geo` extra. Raises
    UnreadableFileError.
    """
    if not isinstance(source, str) or parse_array_item(source):
        return Georeference()
    path = list_files(source)[0]
    image_format = detect_format(head := read_head(path, HEAD_BYTES))
    georeference = Georeference()
    if image_format == "Tiff":
        with open_range_reader(path) as file, open_decoder(head):
            georeference = _read_tags(file)
    stem, suffix = os.path.splitext(path)
    world_files = f"{stem}{suffix[:2]}{suffix[-1:]}w", f"{path}w", f"{stem}.wld"
    is_required = not georeference.tags and any(map(os.path.isfile, world_files))
    is_useful = image_format in (None, "Jpeg2K") or os.path.isfile(f"{path}.aux.xml")
    if is_required or (is_useful and os.path.isfile(path) and has_rasterio()):
        return _convert_with_gdal(path)
    return georeference


def _read_tags(file: IO[bytes]) -> Georeference:
    with tifffile.TiffFile(file) as tiff:
        tags = tiff.pages.first.tags
        if tags.valueof("Orientation", 1) != 1:  # the tags describe the stored pixel grid
            return Georeference()
        values = [(tags[code], tags[code].value) for code in _TAG_CODES if code in tags]
    return Georeference(
        tuple(
            (tag.code, tag.dtype, tag.count, tuple(np.ravel(value).tolist()))
            if not isinstance(value, str)
            else (tag.code, tag.dtype, 0, value.encode())
            for tag, value in values
        )
    )


def _convert_with_gdal(path: str) -> Georeference:
    """Let GDAL write the georeferencing of `path` to a GeoTIFF of one pixel, and read its tags."""
    with open_gdal_dataset(path) as dataset:
        control_points, control_point_crs = dataset.gcps
        profile = {"crs": dataset.crs or control_point_crs, "rpcs": dataset.rpcs}
        if dataset.transform.is_identity:
            profile["gcps"] = control_points
        else:
            profile["transform"] = dataset.transform
    file = BytesIO()
    with open_gdal_dataset(file, "w", "GTiff", 1, 1, 1, dtype="uint8", **profile):
        pass
    return _read_tags(BytesIO(file.getvalue()))
