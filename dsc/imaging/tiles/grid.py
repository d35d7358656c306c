"""Division of large images into square tiles, in row-major order."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any

from dsc.batches import split_into_batches
from dsc.imaging.raster import Raster
from dsc.imaging.tiles.windows import ImageExtent, WindowReader, open_window_reader
from dsc.storage.retries import UnreadableFileError

TILE_POSITION_COLUMNS = ("x", "y", "width", "height")
_MAX_WINDOW_VALUES = 2**24  # values read at once, unless one tile has more
_PIXELS_PER_TILE = 50_000  # decoding this many takes about a tenth of the time to encode a tile


@dataclass(frozen=True)
class Tile:
    """A rectangle of an image. `x` and `y` are pixel offsets from the upright top left corner."""

    path: str
    x: int
    y: int
    width: int
    height: int

    def __fspath__(self) -> str:
        return self.path


@dataclass(frozen=True)
class TileGrid:
    """The tiles of one image.

    The last tile of a row or column is shifted to end at the image's edge, because a smaller tile
    would be processed at a different scale.
    """

    path: str
    extent: ImageExtent
    tile_size: int

    @property
    def shape(self) -> tuple[int, int]:
        return -(-self.extent.height // self.tile_size), -(-self.extent.width // self.tile_size)

    def __len__(self) -> int:
        return self.shape[0] * self.shape[1]

    def __getitem__(self, index: int) -> Tile:
        row, column = divmod(index, self.shape[1])
        width, height = (
            min(self.tile_size, self.extent.width),
            min(self.tile_size, self.extent.height),
        )
        x = min(column * self.tile_size, self.extent.width - width)
        y = min(row * self.tile_size, self.extent.height - height)
        return Tile(self.path, x, y, width, height)

    def iterate_batches(self, batch_size: int) -> Iterator[list[Tile]]:
        """Yield batches of tiles, larger than `batch_size` if the file's segments are large.

        Each batch decodes its segments again, and larger batches amortize that cost.
        """
        width, height = self.extent.segment
        batch_size = max(batch_size, width * max(height, self.tile_size) // _PIXELS_PER_TILE)
        for indices in split_into_batches(range(len(self)), batch_size):
            yield [self[index] for index in indices]


class TileSequence(Sequence[Tile]):
    """A lazy sequence of the tiles of several images."""

    def __init__(self, grids: list[TileGrid]) -> None:
        self.grids = grids
        self._starts = [0, *accumulate(map(len, grids))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: Any) -> Any:
        """Return the tile at `index`. Slices are not supported."""
        index = range(len(self))[index]
        grid_index = bisect_right(self._starts, index) - 1
        return self.grids[grid_index][index - self._starts[grid_index]]

    def iterate_batches(self, batch_size: int) -> Iterator[list[Tile]]:
        for grid in self.grids:
            yield from grid.iterate_batches(batch_size)


def read_image_extent(
    source: Any, apply_metadata: bool = True
) -> ImageExtent | UnreadableFileError:
    """Return the image's dimensions, or the error that prevents reading them."""
    try:
        with open_window_reader(source, apply_metadata) as image:
            return image.extent
    except UnreadableFileError as error:
        return error


def read_tiles(
    tiles: Sequence[Tile], apply_metadata: bool = True
) -> Iterator[Raster | UnreadableFileError]:
    """Yield the raster, or the read error, of each of consecutive `tiles` of one image."""
    with ExitStack() as exit_stack:
        try:
            image = exit_stack.enter_context(open_window_reader(tiles[0].path, apply_metadata))
        except UnreadableFileError as error:
            yield from [error] * len(tiles)
            return
        tiles_per_window = max(
            _MAX_WINDOW_VALUES // (tiles[0].width * tiles[0].height * image.extent.depth), 1
        )
        for _, row in groupby(tiles, lambda tile: tile.y):
            for adjacent_tiles in split_into_batches(list(row), tiles_per_window):
                yield from _read_adjacent_tiles(image, adjacent_tiles)


def _read_adjacent_tiles(
    image: WindowReader, tiles: Sequence[Tile]
) -> list[Raster | UnreadableFileError]:
    """Read adjacent `tiles` of one row as a single window."""
    first, last = tiles[0], tiles[-1]
    rows, columns = slice(first.y, first.y + first.height), slice(first.x, last.x + last.width)
    try:
        window = image.read(rows, columns)
    except UnreadableFileError as error:
        if len(tiles) == 1:
            return [error]
        # A corrupt segment fails only the tiles that overlap it.
        return [result for tile in tiles for result in _read_adjacent_tiles(image, [tile])]
    starts = (tile.x - first.x for tile in tiles)
    return [window.select_pixels(slice(None), slice(x, x + first.width)) for x in starts]
