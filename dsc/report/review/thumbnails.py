"""Thumbnails for the review page, as large as the page's size budget allows."""

from math import isqrt
from pathlib import Path
from typing import Any

from dsc.batches import split_into_batches
from dsc.pipeline.stages.dataset import Dataset
from dsc.report.image_encoding import encode_data_url, encode_jpeg_url
from dsc.report.originals import load_report_images
from dsc.storage import archives
from dsc.storage.urls import is_url
from dsc.types import Array

PIXEL_BUDGET = 100_000_000  # for all thumbnails together: about 25 MB of HTML
MAX_THUMBNAIL_SIZE, MIN_THUMBNAIL_SIZE = 1024, 96
_PNG_TO_JPEG_SIZE_RATIO = 10  # approximate
_DECODE_BATCH_SIZE = 64


def compute_thumbnail_size(image_count: int) -> int:
    """Return the maximum side length, in pixels, for each of `image_count` thumbnails."""
    return max(
        min(isqrt(PIXEL_BUDGET // max(image_count, 1)), MAX_THUMBNAIL_SIZE), MIN_THUMBNAIL_SIZE
    )


def encode_review_thumbnails(
    dataset: Dataset, rows: list[int], max_size: int
) -> dict[int, dict[str, Any]]:
    """Map each readable row to the URLs of its `thumbnail` and its larger `original`, if any."""
    return {
        row: {
            "thumbnail": _encode_thumbnail(pixels, max_size),
            "original": _get_original_url(dataset, row, pixels, max_size),
        }
        for batch in split_into_batches(rows, _DECODE_BATCH_SIZE)
        for row, pixels in load_report_images(dataset, batch, max_size).items()
    }


def _encode_thumbnail(pixels: Array, max_size: int) -> str:
    """Encode a small image as PNG: when enlarged, JPEG artefacts would look like texture."""
    is_png_within_budget = (
        _PNG_TO_JPEG_SIZE_RATIO * pixels.shape[0] * pixels.shape[1] <= max_size**2
    )
    return encode_data_url(pixels) if is_png_within_budget else encode_jpeg_url(pixels)


def _get_original_url(dataset: Dataset, row: int, pixels: Array, max_size: int) -> str | None:
    """Return the file URL of a local JPEG or 8-bit PNG of `max_size` pixels or more, or None.

    Browsers decode such a file as dsc does, and need no network access for it.
    """
    source = dataset.sources[row]
    if not isinstance(source, str) or is_url(source) or max(pixels.shape[:2]) < max_size:
        return None
    is_plain = dataset.is_high_depth is not None and not dataset.is_high_depth[row]
    suffixes = (".jpg", ".jpeg", ".png") if is_plain else (".jpg", ".jpeg")
    if not source.lower().endswith(suffixes) or archives.split_archive_path(source):
        return None
    return Path(source).absolute().as_uri()
