"""The division of an image into tasks, and a map over tasks that resumes from the store."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from dsc import __version__
from dsc.cache.namespace import CacheNamespace
from dsc.datasets.sources import Source
from dsc.features.coding.base import Arrays
from dsc.features.dense.grid import Block
from dsc.fingerprints import compute_fingerprint
from dsc.imaging.decoding import DecoderVersion
from dsc.imaging.raster import Raster
from dsc.imaging.tiles.windows import ImageExtent, open_window_reader
from dsc.runtime.job import Job
from dsc.storage.files import get_version
from dsc.storage.zarr_io import CorruptBlockError

BLOCK_SIZE = 1024  # pixels: the side of a block that is processed at once
_MAX_AREA_VALUES = 2**27  # that a task reads from a file in strips
MAX_UNCACHED_PIXELS = 2**22  # a run of at most this many takes about a second


def split_into_areas(extent: ImageExtent, block_size: int) -> list[Block]:
    """Return one area of whole blocks for each task, so that few segments are decoded twice."""
    width, height = (-(-length // block_size) * block_size for length in extent.segment)
    max_width = _MAX_AREA_VALUES // (min(height, extent.height) * extent.depth)
    width = min(width, max(max_width // block_size, 1) * block_size)
    return list(Block(0, 0, extent.height, extent.width).split(height, width))


@contextmanager
def open_area(
    source: Source, area: Block, apply_metadata: bool = True
) -> Iterator[Callable[[Block], Raster]]:
    """Decode `area` once, and yield a reader of its blocks. The image is mirrored at its edges.

    Raises UnreadableFileError.
    """
    with open_window_reader(source, apply_metadata) as image:
        height, width = image.extent.height, image.extent.width
        # A pixel beyond an edge mirrors one that is as far inside.
        top, left = min(area.top, 2 * height - area.bottom), min(area.left, 2 * width - area.right)
        bottom, right = max(area.bottom, -area.top), max(area.right, -area.left)
        inside = Block(max(top, 0), max(left, 0), min(bottom, height), min(right, width))
        raster = image.read(*inside.get_slices())
    with open_window_reader(raster) as decoded:
        yield lambda block: decoded.read_padded(*block.get_slices(inside))


def identify_source(source: Source) -> tuple[str, str] | None:
    """Return what changes with the content of a file, or None for an array or a plain URL."""
    version = get_version(source) if isinstance(source, str) else None
    return (source, version) if version else None


class TaskCache:
    """The results of a run's tasks, which stay in the store until the run has succeeded."""

    def __init__(self, job: Job, pixel_count: int) -> None:
        self._job, self._is_enabled = job, pixel_count > MAX_UNCACHED_PIXELS
        self._namespaces: list[CacheNamespace] = []

    def map_tasks(
        self, function: Callable[[Any], Arrays], key: Any, tasks: Iterable[tuple[Any, Any]]
    ) -> Iterator[Arrays]:
        """Yield `function(item)` in order, for each `(item_key, item)` of `tasks`.

        `key` and `item_key` determine a result, which is not cached if `item_key` is None.
        """
        namespace = None
        if self._is_enabled:
            fingerprint = compute_fingerprint(__version__, DecoderVersion(), key)
            self._namespaces.append(
                namespace := self._job.store.get_namespace("results", fingerprint)
            )
        named_items = (
            (item_key and namespace and compute_fingerprint(item_key), item)
            for item_key, item in tasks
        )
        return self._job.map(partial(process_area, function, namespace), named_items)

    def discard_results(self) -> None:
        if self._namespaces:
            self._job.store.discard_namespaces(self._namespaces)


def process_area(
    function: Callable[[Any], Arrays], namespace: CacheNamespace | None, task: tuple[Any, Any]
) -> Arrays:
    """Read a task's result from `namespace`, or compute and write it. This runs on a worker."""
    name, item = task
    if not (name and namespace):
        return function(item)
    with suppress(CorruptBlockError):
        if block := namespace.get_named_block(name):
            return block.read()
    namespace.write_named_block(name, arrays := function(item))
    return arrays
