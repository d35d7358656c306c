"""Small georeferenced rasters and vector layers."""

import json

import numpy as np
import rasterio
from rasterio.transform import Affine

CRS = "EPSG:32617"
TRANSFORM = Affine(10, 0, 500_000, 0, -10, 4_000_000)


def write_raster(path, values, driver="GTiff", **profile):
    """Write `values` of shape (H, W) or (H, W, band) with GDAL."""
    bands = np.moveaxis(np.atleast_3d(values), 2, 0)
    count, height, width = bands.shape
    profile = {"crs": CRS, "transform": TRANSFORM, "dtype": bands.dtype} | profile
    with rasterio.open(path, "w", driver, width, height, count, **profile) as dataset:
        dataset.write(bands)
    return str(path)


def create_rectangle(left, top, right, bottom, transform=Affine.identity()):  # noqa: B008
    """Return the GeoJSON polygon of a rectangle of pixels, in the coordinates of `transform`."""
    corners = (left, top), (right, top), (right, bottom), (left, bottom), (left, top)
    return {"type": "Polygon", "coordinates": [[list(transform @ corner) for corner in corners]]}


def create_feature(geometry, **properties):
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def write_geojson(path, features, crs=None):
    members = {"crs": {"type": "name", "properties": {"name": crs}}} if crs else {}
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features} | members))
    return path
