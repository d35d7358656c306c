"""Maps as tiled, compressed TIFFs on their image's pixel grid, written in constant memory."""

import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from typing import IO, Any, NamedTuple
lazy from xml.sax.saxutils import escape, quoteattr

import numpy as np
lazy import imagecodecs
lazy import tifffile

from dsc.errors import InputError
from dsc.imaging.georeferencing import read_georeference
from dsc.imaging.tiles.windows import open_window_reader
from dsc.storage.files import path_exists
from dsc.storage.outputs import is_unmodified_output, open_atomic_output, save_bytes
from dsc.storage.retries import UnreadableFileError
from dsc.storage.urls import get_suffix, redact_url
from dsc.types import Array

MAP_TILE_SIZE = 256
MAP_PRODUCER = "predict --maps"
_FIRST_COLOURS = (
    "1f5fbf eb5a0a 14866d a23fb5 f2c218 d6336c 6cc8ec 8c5a2b 9bd35a f7a8c4 15264f c3b1f0"
)
# The steps of an additive low-discrepancy sequence in three dimensions.
_COLOUR_STEPS = 1.2207440846 ** -np.arange(1.0, 4)
_PHOTOMETRIC, _COLOUR_MAP, _GDAL_METADATA, _GDAL_NODATA = 262, 320, 42112, 42113  # tag codes
_MAX_CLASSIC_TIFF_BYTES = 2**32 - 2**25
_INVALID_XML_CHARACTERS = re.compile("[\0-\x1f\ud800-\udfff\ufffe\uffff]")


class MapBlock(NamedTuple):
    """Whole tiles of a map: its edges are at multiples of `MAP_TILE_SIZE` or the image's edge."""

    x: int
    y: int
    values: Array


def get_class_colours(class_count: int) -> Array:
    """Return distinct uint8 RGB colours of shape (class, 3). Each depends only on its index."""
    first_colours = np.frombuffer(bytes.fromhex(_FIRST_COLOURS), np.uint8).reshape(-1, 3)
    other_colours = 24 + 216 * (np.arange(1, class_count)[:, None] * _COLOUR_STEPS % 1)
    return np.concatenate([first_colours, other_colours.astype(np.uint8)])[:class_count]


def encode_class_bands(probabilities: Array, is_nodata: Array) -> Array:
    """Convert `probabilities` of shape (H, W, class) to a class map's bands, of shape (H, W, 2).

    The bands are the most probable class, counted from 1, and its probability in percent. Both are
    0 where `is_nodata`, of shape (H, W), is True, and nowhere else.
    """
    bands = np.empty((*is_nodata.shape, 2), np.min_scalar_type(probabilities.shape[2]))
    bands[..., 0] = probabilities.argmax(axis=2) + 1
    bands[..., 1] = np.fmax(np.rint(100 * probabilities.max(axis=2)), 1)
    bands[is_nodata] = 0
    return bands


def write_map(
    url: str, image_source: Any, blocks: Iterable[MapBlock], classes: Sequence[str] | None = None
) -> None:
    """Write a map atomically, with overviews and the georeferencing of its image.

    Parameters
    ----------
    url : str
        An absolute path or a URL. A class map also gets a QGIS style with the suffix .qml.
    image_source : path or array
        The image that the map describes.
    blocks : iterable of MapBlock
        In any order. Pixels in no block are no-data. With `classes` the values are those of
        `encode_class_bands`; otherwise they are floats of shape (H, W), with NaN for no-data.
    classes : sequence of str, optional
    """
    try:
        with open_window_reader(image_source) as image:
            height, width = image.extent.height, image.extent.width
        georeference = read_georeference(image_source)
    except UnreadableFileError as reason:
        raise InputError(f"Cannot write {redact_url(url)} from its image: {reason}.") from None
    level_tags: list[Any] = [(_GDAL_NODATA, "s", 0, "nan" if classes is None else "0")]
    if classes is None:
        empty_tile = np.full((MAP_TILE_SIZE, MAP_TILE_SIZE), np.nan, np.float32)
    else:
        empty_tile = np.zeros((MAP_TILE_SIZE, MAP_TILE_SIZE, 2), np.min_scalar_type(len(classes)))
        colour_map = np.zeros((3, 256**empty_tile.itemsize), np.uint16)
        colour_map[:, 1 : len(classes) + 1] = get_class_colours(len(classes)).T * np.uint16(257)
        level_tags.append((_COLOUR_MAP, "H", colour_map.size, colour_map.ravel()))
    image_tags = [*georeference.tags, (_GDAL_METADATA, "s", 0, _format_metadata(classes))]
    with tempfile.TemporaryFile() as spool, open_atomic_output(url, MAP_PRODUCER) as file:
        levels = [_TileSpool(spool, height, width, empty_tile)]
        for block in blocks:
            levels[0].add_block(block)
        while max(levels[-1].height, levels[-1].width) > MAP_TILE_SIZE:
            levels.append(levels[-1].build_overview())
        with tifffile.TiffWriter(file, bigtiff=spool.seek(0, 2) > _MAX_CLASSIC_TIFF_BYTES) as tiff:
            for index, level in enumerate(levels):
                tiff.write(
                    level.iterate_encoded_tiles(),
                    shape=(level.height, level.width, *empty_tile.shape[2:]),
                    dtype=empty_tile.dtype,
                    tile=empty_tile.shape[:2],
                    compression="zlib",
                    subfiletype=min(index, 1),  # 1 is a reduced-resolution image
                    extratags=level_tags if index else level_tags + image_tags,
                    metadata=None,
                    software="dsc",
                    photometric="minisblack",
                    extrasamples=None if classes is None else ["unspecified"],
                )
        if classes is not None:  # tifffile does not write a palette image with a second band
            file.flush()
            with tifffile.TiffFile(file.name, mode="r+") as written_tiff:
                for page in written_tiff.pages:
                    page.aspage().tags[_PHOTOMETRIC].overwrite(tifffile.PHOTOMETRIC.PALETTE)
    if classes is not None:
        _write_qgis_style(url, classes)


class _TileSpool:
    """The compressed tiles of one resolution level, in a temporary `file` that levels share."""

    def __init__(self, file: IO[bytes], height: int, width: int, empty_tile: Array) -> None:
        self.height, self.width = height, width
        self._file, self._empty_tile = file, empty_tile
        self._encoded_empty_tile = imagecodecs.deflate_encode(empty_tile)
        self._byte_ranges: dict[tuple[int, int], tuple[int, int]] = {}  # by the tile's (y, x)

    def add_block(self, block: MapBlock) -> None:
        height, width = block.values.shape[:2]
        for start, length, limit in (block.y, height, self.height), (block.x, width, self.width):
            stop = start + length
            if start % MAP_TILE_SIZE or stop > limit or (stop < limit and stop % MAP_TILE_SIZE):
                raise ValueError(
                    f"A block of {width}×{height} pixels at x={block.x}, y={block.y} is not whole "
                    f"tiles of a map of {self.width}×{self.height} pixels."
                )
        for y, x in _iterate_tile_offsets(height, width):
            values = block.values[y : y + MAP_TILE_SIZE, x : x + MAP_TILE_SIZE]
            tile = self._empty_tile.copy()
            tile[: values.shape[0], : values.shape[1]] = values
            data = imagecodecs.deflate_encode(tile, level=1)
            self._byte_ranges[block.y + y, block.x + x] = self._file.seek(0, 2), len(data)
            self._file.write(data)

    def build_overview(self) -> _TileSpool:
        """Return the level at half the resolution. Subsampling keeps class indices valid."""
        height, width = -(-self.height // 2), -(-self.width // 2)
        overview = _TileSpool(self._file, height, width, self._empty_tile)
        for y, x in _iterate_tile_offsets(height, width):
            rows = [
                np.hstack([self._decode_tile(2 * y + dy, 2 * x + dx) for dx in (0, MAP_TILE_SIZE)])
                for dy in (0, MAP_TILE_SIZE)
            ]
            overview.add_block(MapBlock(x, y, np.vstack(rows)[::2, ::2][: height - y, : width - x]))
        return overview

    def iterate_encoded_tiles(self) -> Iterator[bytes]:
        return (self._read_tile(y, x) for y, x in _iterate_tile_offsets(self.height, self.width))

    def _read_tile(self, y: int, x: int) -> bytes:
        if (y, x) not in self._byte_ranges:
            return bytes(self._encoded_empty_tile)
        offset, length = self._byte_ranges[y, x]
        self._file.seek(offset)
        return self._file.read(length)

    def _decode_tile(self, y: int, x: int) -> Array:
        data = imagecodecs.deflate_decode(self._read_tile(y, x), out=self._empty_tile.nbytes)
        return np.frombuffer(data, self._empty_tile.dtype).reshape(self._empty_tile.shape)


def _iterate_tile_offsets(height: int, width: int) -> Iterator[tuple[int, int]]:
    return product(range(0, height, MAP_TILE_SIZE), range(0, width, MAP_TILE_SIZE))


def _format_metadata(classes: Sequence[str] | None) -> bytes:
    """Return the GDAL_METADATA tag, which names the bands and the classes."""
    items = [
        f'<Item name="DESCRIPTION" sample="{index}" role="description">{name}</Item>'
        for index, name in enumerate(["anomaly_score"] if classes is None else ["class", "score"])
    ]
    for value, name in enumerate(classes or (), 1):
        text = escape(escape(_INVALID_XML_CHARACTERS.sub(" ", name)))  # GDAL unescapes twice
        items.append(f'<Item name="CLASS_{value}" sample="0">{text}</Item>')
    return f"<GDALMetadata>{''.join(items)}</GDALMetadata>".encode()


def _write_qgis_style(map_url: str, classes: Sequence[str]) -> None:
    """Write the map's default style, unless the user has saved one.

    Without a style, QGIS ignores the palette of a raster with two bands, and draws them as RGB.
    """
    stem, _, query = map_url.rpartition(get_suffix(map_url) or ".")
    url = f"{stem or map_url}.qml{query if stem else ''}"
    if path_exists(url) and not is_unmodified_output(url, MAP_PRODUCER):
        return
    entries = "".join(
        f'<paletteEntry value="{value}" color="#{colour.tobytes().hex()}" alpha="255" '
        f"label={quoteattr(_INVALID_XML_CHARACTERS.sub(' ', name))}/>\n"
        for value, (name, colour) in enumerate(
            zip(classes, get_class_colours(len(classes)), strict=True), 1
        )
    )
    style = (
        '<qgis version="3.0.0"><pipe><rasterrenderer type="paletted" band="1" opacity="1">'
        f"<colorPalette>\n{entries}</colorPalette></rasterrenderer></pipe></qgis>\n"
    )
    save_bytes(url, style.encode(), MAP_PRODUCER)
