"""Vector layers: GeoJSON, and through the `geo` extra GeoPackages and shapefiles."""

import json
import re
import warnings
from collections.abc import Iterator
from io import BytesIO
from itertools import accumulate
from typing import Any

import numpy as np

from dsc import limits
from dsc.datasets.regions.annotations import Annotation, Scene, read_labels_and_groups
from dsc.datasets.regions.shapes import Shape, rasterize_shapes
from dsc.datasets.tables.options import InputOptions
from dsc.errors import InputError
from dsc.imaging.decoders import import_extra
from dsc.imaging.georeferencing import read_georeference
from dsc.storage.files import read_file_bytes
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import format_truncated_list, is_url, redact_url
from dsc.types import Array

_LONGITUDE_LATITUDE = "EPSG:4326"
_QUPATH_ATTRIBUTES = "objectType", "object_type", "isLocked"
_QUPATH_REGION_CLASS = "Region*"  # delimits an area of interest, and is no training class


class Layer:
    """Labelled GeoJSON `features`, which can be rasterized on any image.

    `crs` is the coordinate system that the file `name` declares, if any.
    """

    def __init__(
        self, name: str, features: list[Any], crs: str | None, options: InputOptions
    ) -> None:
        self.name, self._crs = name, crs
        records = [feature.get("properties") or {} for feature in features]
        self._is_qupath = any(key in record for record in records for key in _QUPATH_ATTRIBUTES)
        self._labels_and_groups = [
            ("" if label == _QUPATH_REGION_CLASS else label, group)
            for label, group in read_labels_and_groups(
                name, records, options, "classification" if self._is_qupath else ""
            )
        ]
        self._shapes = [list(_parse_geometry(feature["geometry"])) for feature in features]
        paths = [[path for shape in shapes for path in shape.paths] for shapes in self._shapes]
        self._vertex_counts = np.array([sum(map(len, each)) for each in paths], int)
        self._vertices = np.concatenate([np.empty((0, 2)), *(p for each in paths for p in each)])
        self._vertices_by_crs: dict[str, Array] = {}

    def __len__(self) -> int:
        return len(self._shapes)

    def is_georeferenced_on(self, scene: Scene) -> bool:
        """Return whether the coordinates are on a map, rather than the pixels of `scene`."""
        return not self._is_qupath and read_georeference(scene.source).transform is not None

    def rasterize_features(self, scene: Scene) -> dict[int, Annotation]:
        """Return the annotation of each feature that covers a pixel of `scene`, by its index."""
        vertices, (width, height) = self._convert_to_pixels(scene), scene.extent[:2]
        indices = np.flatnonzero(self._vertex_counts)
        starts = (np.cumsum(self._vertex_counts) - self._vertex_counts)[indices]
        is_near = np.maximum.reduceat(vertices, starts) >= 0
        is_near &= np.minimum.reduceat(vertices, starts) <= (width, height)
        annotations = {}
        for index, start in np.stack([indices, starts], 1)[is_near.all(axis=1)].tolist():
            shapes = []
            for kind, paths in self._shapes[index]:
                *offsets, stop = accumulate(map(len, paths))
                shapes.append(Shape(kind, np.split(vertices[start : start + stop], offsets)))
                start += stop
            region = rasterize_shapes(shapes, height, width)
            if len(region.runs):
                annotations[index] = Annotation(region, *self._labels_and_groups[index])
        return annotations

    def describe_mismatch(self, scene: Scene) -> str:
        """Describe where the features are, for the error that none is on `scene`."""
        vertices = self._convert_to_pixels(scene)
        if not len(vertices):
            return f"{self.name} has no shapes."
        (left, top), (right, bottom) = vertices.min(axis=0), vertices.max(axis=0)
        units = "map coordinates" if self.is_georeferenced_on(scene) else "pixels"
        return (
            f"No shape of {self.name} covers a pixel of the images. Read as {units}, the shapes "
            f"span the columns {left:,.0f} to {right:,.0f} and the rows {top:,.0f} to "
            f"{bottom:,.0f} of {scene.name}, which has {scene.extent.width}×{scene.extent.height} "
            "pixels. Check that both files declare their coordinate systems."
        )

    def _convert_to_pixels(self, scene: Scene) -> Array:
        vertices = self._vertices
        if self._is_qupath or not len(vertices):
            return vertices
        georeference = read_georeference(scene.source)
        is_in_degrees = (np.abs(vertices) <= (180, 90)).all()
        if (transform := georeference.transform) is None:
            if np.median(vertices[:, 1]) < 0:  # QGIS draws such an image below the x axis
                return vertices * (1, -1)
            if self._crs and is_in_degrees:
                raise InputError(
                    f"{self.name} declares a coordinate system, but {scene.name} is not "
                    "georeferenced. Give the georeferenced image, or shapes in pixels."
                )
            return vertices
        # GeoJSON is in degrees by default, but GDAL also omits a system that has no EPSG code.
        crs = self._crs or (_LONGITUDE_LATITUDE if is_in_degrees else None)
        if crs and (image_crs := georeference.read_crs()) and image_crs != crs:
            if image_crs not in self._vertices_by_crs:
                self._vertices_by_crs[image_crs] = _reproject(vertices, crs, image_crs)
            vertices = self._vertices_by_crs[image_crs]
        return (vertices - transform[:2, 2]) @ np.linalg.inv(transform[:2, :2]).T


def parse_geojson(name: str, document: Any, options: InputOptions) -> Layer:
    """Parse a feature collection, or as QuPath also exports, a list of features or a single one."""
    match document:
        case {"features": list(features)} | list(features) if all(
            isinstance(feature, dict) and "geometry" in feature for feature in features
        ):
            pass
        case {"geometry": _}:
            features = [document]
        case _:
            raise InputError(f"{name} is neither GeoJSON nor COCO. Export one of those, or masks.")
    match document:
        case {"crs": {"properties": {"name": str(crs)}}}:
            crs = re.sub(r"^urn:ogc:def:crs:EPSG:[\d.]*:", "EPSG:", crs)
            return Layer(name, features, re.sub(r".*:CRS84$", _LONGITUDE_LATITUDE, crs), options)
    return Layer(name, features, None, options)


def read_ogr_layer(path: str, options: InputOptions) -> Layer:
    """Read a vector file with GDAL. `options.sheet` selects one of several layers."""
    pyogrio, name = import_extra("pyogrio", "geo"), redact_url(path)
    source = read_file_bytes(path, limits.MAX_FILE_BYTES) if is_url(path) else path
    try:
        with warnings.catch_warnings(action="ignore"):
            names = [layer for layer, kind in pyogrio.list_layers(source) if kind]
            layer_name = options.sheet or (names[0] if len(names) == 1 else None)
            if layer_name not in names:
                raise InputError(
                    f"{name} has the layers {format_truncated_list(names, 20) or '(none)'}. Name "
                    "one with --sheet."
                )
            metadata, _, geometries, columns = pyogrio.raw.read(
                source, layer=layer_name, encoding=options.encoding, force_2d=True
            )
            # GDAL converts the well-known binary geometries to GeoJSON.
            file = BytesIO()
            pyogrio.raw.write(file, geometries, [], [], driver="GeoJSON", geometry_type="Unknown")
    except RuntimeError as error:  # the base class of pyogrio's errors
        raise UnreadableFileError(str(error).partition(";")[0].rstrip(".")) from None
    features = json.loads(file.getvalue())["features"]
    for feature, *values in zip(features, *columns, strict=True):
        feature["properties"] = dict(zip(metadata["fields"], values, strict=True))
    return Layer(name, features, metadata["crs"], options)


def _parse_geometry(geometry: Any) -> Iterator[Shape]:
    if geometry is None:
        return
    if (kind := geometry["type"]) == "GeometryCollection":
        for member in geometry["geometries"]:
            yield from _parse_geometry(member)
        return
    parts = geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]
    for part in filter(None, parts):
        match kind.removeprefix("Multi"):
            case "Point":
                yield Shape("point", [_parse_path([part])])
            case "LineString":
                yield Shape("line", [_parse_path(part)])
            case "Polygon":
                yield Shape("polygon", [_parse_path(ring) for ring in part])
            case _:
                raise ValueError(f"{kind!r} is not a GeoJSON geometry")


def _parse_path(positions: list[Any]) -> Array:
    return np.array([(x, y) for x, y, *_ in positions], float).reshape(-1, 2)


def _reproject(vertices: Array, source_crs: str, target_crs: str) -> Array:
    warp = import_extra("rasterio.warp", "geo")
    try:
        return np.transpose(warp.transform(source_crs, target_crs, *vertices.T))
    except Exception as error:  # rasterio does not export the classes of GDAL's errors
        raise UnreadableFileError(f"its coordinates cannot be reprojected ({error})") from None
