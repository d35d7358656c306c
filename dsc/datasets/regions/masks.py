"""Masks: images whose values are labels. Each connected area of one value is a region."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
lazy from scipy.sparse import coo_array
lazy from scipy.sparse.csgraph import connected_components

from dsc.datasets.region import (
    Region,
    encode_runs,
    expand_ranges,
    get_run_offsets,
    group_runs,
)
from dsc.datasets.regions.annotations import Annotation, Scene
from dsc.errors import InputError
from dsc.imaging.georeferencing import read_georeference
from dsc.imaging.raster import Raster
from dsc.imaging.tiles.windows import open_window_reader
from dsc.storage.retries import UnreadableFileError
from dsc.types import Array

MAX_RUNS = 20_000_000  # of all masks together
_COLOUR_FLAG, _NODATA = 2**30, -(2**31)  # codes outside the range of label values
_WHITE = 255
# An edge value, left by anti-aliasing or JPEG compression, occurs only in short runs.
_MAX_EDGE_RUN_LENGTH, _MAX_EDGE_VALUES = 4, 12
_MIN_CLASS_FRACTION = 0.1  # of the marked pixels; a grey level with more is not an edge value


class MaskRuns(NamedTuple):
    runs: Array  # as in `Region`
    codes: Array  # each run's value, or its RGB colour plus _COLOUR_FLAG, or _NODATA


def read_mask(source: Any, scene: Scene, max_run_count: int) -> MaskRuns:
    """Read the mask of `scene` strip by strip. Raises UnreadableFileError."""
    with open_window_reader(source, apply_palette=False) as mask:
        if mask.extent[:2] != scene.extent[:2]:
            raise UnreadableFileError(
                f"it has {mask.extent.width}×{mask.extent.height} pixels, and its image "
                f"{scene.name} has {scene.extent.width}×{scene.extent.height}"
            )
        _check_alignment(source, scene)
        strips = []
        for first_row, raster in mask.iterate_strips():
            runs, codes = encode_runs(_encode_values(raster))
            runs[:, 0] += first_row
            strips.append((runs, codes))
            if (max_run_count := max_run_count - len(runs)) < 0:
                raise UnreadableFileError(
                    f"the masks have over {MAX_RUNS:,} runs of equal pixels, which is the limit"
                )
    return MaskRuns(*map(np.concatenate, zip(*strips, strict=True)))


def _check_alignment(source: Any, scene: Scene) -> None:
    """Reject a georeferenced mask whose corners are over a pixel from those of its image."""
    if (mask_transform := read_georeference(source).transform) is None:
        return
    if (image_transform := read_georeference(scene.source).transform) is not None:
        corners = np.array([(0, 0, 1), (*scene.extent[:2], 1)]).T
        offset = np.abs(np.linalg.solve(image_transform, mask_transform @ corners) - corners).max()
        if offset > 1:
            raise UnreadableFileError(
                f"its georeferencing is {offset:,.1f} pixels from that of {scene.name}: warp it "
                "to the grid of the image"
            )


def _encode_values(raster: Raster) -> Array:
    """Return the int32 code of each pixel, of shape (H, W). A transparent pixel has the code 0."""
    band_count = raster.values.shape[2]
    is_nodata = raster.get_nodata_mask().all(axis=2)
    values = np.where(is_nodata[..., None], 0, raster.values)
    if band_count > 4 or (band_count > 2 and values.dtype != np.uint8):
        raise UnreadableFileError(f"a mask has one band or is 8-bit RGB, not {band_count} bands")
    if values.itemsize > 2 and ((np.abs(values) >= _COLOUR_FLAG).any() or (values % 1).any()):
        raise UnreadableFileError(f"a mask's values are integers below {_COLOUR_FLAG:,}")
    codes = values[..., 0].astype(np.int32)
    if band_count > 2:
        red, green, blue = np.moveaxis(values[..., :3].astype(np.int32), 2, 0)
        colours = _COLOUR_FLAG | red << 16 | green << 8 | blue
        codes = np.where((red == green) & (red == blue), red, colours)
    if band_count in (2, 4):
        codes[values[..., -1] == 0] = 0
    if raster.nodata != 0:
        codes[is_nodata] = _NODATA
    return codes


def is_antialiased(masks: Sequence[MaskRuns]) -> bool:
    """Return whether `masks` are black and white with soft edges.

    Raise InputError if they have soft edges between other values, which no threshold separates.
    """
    if not masks:
        return False
    codes, indices = np.unique(np.concatenate([mask.codes for mask in masks]), return_inverse=True)
    lengths = np.concatenate([mask.runs[:, 2] - mask.runs[:, 1] for mask in masks])
    areas = np.bincount(indices, lengths)
    is_edge_value = areas < _MAX_EDGE_RUN_LENGTH * np.bincount(indices)
    is_colour = codes >= _COLOUR_FLAG
    if is_edge_value.sum() <= _MAX_EDGE_VALUES or not (_WHITE in codes or is_colour.any()):
        return False
    is_class = ~is_edge_value & (areas > _MIN_CLASS_FRACTION * areas.sum())
    if codes.max() > _WHITE or (is_class & (codes > 16) & (codes < _WHITE - 16)).any():
        raise InputError(
            f"The masks have {len(codes):,} values, {is_edge_value.sum():,} of them only in specks "
            "or at edges, and are not black and white. Save them as PNG or TIFF without "
            "anti-aliasing, with one value for each class."
        )
    return True


def threshold_mask(mask: MaskRuns) -> MaskRuns:
    """Make the runs of at least half intensity white, and drop the others."""
    is_kept = (mask.codes > _WHITE // 2) | (mask.codes == _NODATA)
    return MaskRuns(mask.runs[is_kept], np.where(mask.codes[is_kept] > 0, _WHITE, _NODATA))


def split_mask(mask: MaskRuns, width: int, missing_label: str | None) -> list[Annotation]:
    """Return an annotation for each 8-connected component of equal values."""
    starts, stops = get_run_offsets(mask.runs, width).T
    first, second = (
        np.concatenate(indices)
        for indices in zip(
            *(
                expand_ranges(  # the runs that touch each run, in its own row and in the next
                    np.searchsorted(stops, starts + shift),
                    np.searchsorted(starts, stops + shift, side="right"),
                )
                for shift in (0, width + 1)
            ),
            strict=True,
        )
    )
    is_linked = mask.codes[first] == mask.codes[second]
    links = is_linked[is_linked], (first[is_linked], second[is_linked])
    count, component_ids = connected_components(coo_array(links, (len(starts),) * 2), False)
    codes = np.empty(count, int)
    codes[component_ids] = mask.codes
    labels = (_format_code(code) for code in codes.tolist())
    return [
        Annotation(Region(runs), "" if label == missing_label else label)
        for runs, label in zip(group_runs(mask.runs, component_ids, count), labels, strict=True)
    ]


def _format_code(code: int) -> str:
    if code == _NODATA:
        return ""
    return f"#{code - _COLOUR_FLAG:06x}" if code >= _COLOUR_FLAG else str(code)
