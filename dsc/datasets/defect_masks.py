"""The ground-truth masks of anomalous test images."""

import re

from dsc.datasets.sources import Source, read_source
from dsc.errors import InputError
from dsc.imaging.decoding import FULL_SIZE
from dsc.storage.files import path_exists
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import redact_url
from dsc.types import Array

# The image's path, and its mask's: as in MVTec AD, then VisA's converted layout, then beside it.
_MASK_LOCATIONS = (
    (r"(.*[/\\])test([/\\].*)\.\w+", r"\1ground_truth\2_mask.png"),
    (r"(.*[/\\])test([/\\].*)\.\w+", r"\1ground_truth\2.png"),
    (r"(.*)\.\w+", r"\1_mask.png"),
    (r"(.*)\.(?i:jpe?g)", r"\1.png"),
)


def find_defect_mask(source: Source) -> str | None:
    """Return the path of the mask of the image `source`, or None if it has none."""
    for pattern, template in _MASK_LOCATIONS if isinstance(source, str) else ():
        if (match := re.fullmatch(pattern, source)) and path_exists(path := match.expand(template)):
            return path
    return None


def read_defect_mask(path: str, shape: tuple[int, int]) -> Array:
    """Return the pixels above half of the mask's maximum. `shape` is that of its image."""
    try:
        pixels = read_source(path).decode_pixels(FULL_SIZE)
    except UnreadableFileError as error:
        raise InputError(f"Cannot read the mask {redact_url(path)}: {error}.") from None
    if pixels.shape[:2] != shape:
        raise InputError(
            f"The mask {redact_url(path)} has the shape {pixels.shape[:2]}, and its image {shape}."
        )
    levels = pixels.max(axis=2) if pixels.ndim == 3 else pixels
    return levels > levels.max() // 2
