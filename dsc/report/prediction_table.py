"""The rows that `dsc predict` writes as CSV or JSON."""

from typing import Any, NamedTuple

from dsc.datasets.sources import SkippedImage, format_csv_path
from dsc.imaging.tiles.grid import TILE_POSITION_COLUMNS, Tile
from dsc.pipeline.predictor import PredictionBatch, Predictor


class PredictionRows(NamedTuple):
    """A batch of rows, and the unreadable images that have no row."""

    header: list[str]
    rows: list[list[Any]]
    skipped: list[SkippedImage]


def format_header(predictor: Predictor[Any], is_tiled: bool) -> list[str]:
    """Return the column names: the path, the predictor's columns, and a tile's position."""
    return ["path", *predictor.columns, *(TILE_POSITION_COLUMNS if is_tiled else ())]


def format_rows(predictor: Predictor[Any], batch: PredictionBatch[Any]) -> list[list[Any]]:
    """Return one row for each readable image in `batch`, in the columns of `format_header`."""
    if not batch.sources:
        return []
    rows, image_indices = [], batch.predictions.image_indices.tolist()
    for source, image_index, cells in zip(
        batch.sources, image_indices, predictor.format_rows(batch.predictions), strict=True
    ):
        if isinstance(source, Tile):
            position = (getattr(source, name) for name in TILE_POSITION_COLUMNS)
            rows.append([format_csv_path(source.path, image_index), *cells, *position])
        else:
            rows.append([format_csv_path(source, image_index), *cells])
    return rows
