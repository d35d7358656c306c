"""Task stubs that simulate a large data set from a sample of real images.

The tasks that scan and code images really run on the sample, which gives their time per image.
After that the results are synthetic: an image's signature and features are assembled from those
of the sample, with a fraction from a few prototype images of its class.
"""

import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any
from unittest.mock import patch

import numpy as np
from scaling.trace import TimedResult

from dsc.batches import split_into_batches
from dsc.cache.namespace import Block
from dsc.cache.store import Store
from dsc.classifiers import iterative
from dsc.classifiers.solver import conjugate_gradient
from dsc.classifiers.solver.nystrom import NystromEmbedding
from dsc.duplicates.signature import THUMBNAIL_SIZE
from dsc.pipeline.stages import dictionary, duplicates, features, scan

CLASS_FEATURE_FRACTION = 0.1  # of an image's features, from its class's prototypes
CLASS_PROTOTYPE_COUNT = 4
SEGMENT_COLUMN_COUNT = 256  # columns that come from one image
MAX_WRITTEN_IMAGES = 32_768  # later blocks point to the files of earlier ones
# The tasks that read the features or the embedding.
SOLVER_TASKS = (
    "load_tile",
    "compute_landmark_kernel",
    "concatenate",
    "embed_shard",
    "compute_mask_covariances",
    "compute_cg_inner_products",
    "compute_search_direction",
    "compute_primal_term",
    "compute_score_term",
)
# For a million images: CIFAR-10's 13, extrapolated by the growth from 50,000 to 250,000 images.
SOLVER_PASS_COUNT = 26


@contextmanager
def patch_solver_convergence() -> Iterator[None]:
    """Solve two systems in `SOLVER_PASS_COUNT` passes: memoized results cannot converge."""
    original = NystromEmbedding.from_gram
    with (
        patch.object(conjugate_gradient, "MAX_PASSES", SOLVER_PASS_COUNT // 2),
        patch.object(iterative, "_MIN_RELATIVE_GAIN", 1),
        patch.object(
            NystromEmbedding, "from_gram", lambda products: original(np.eye(len(products)))
        ),
    ):
        yield


class TaskStubs:
    """Stubs for the per-image tasks. Each stub method has the name of the task that it replaces.

    Image `i` is in class `i % class_count`, and its key ends in its index.
    """

    def __init__(self, sample: list[str], class_count: int) -> None:
        self.sample, self.class_count = sample, class_count
        self._rng, self._scanned_count = np.random.default_rng(0), 0
        self._sample_arrays: dict[str, np.ndarray] = {}
        self._written_blocks: list[Block] = []

    @contextmanager
    def patch_tasks(self) -> Iterator[None]:
        with ExitStack() as stack:
            # The plan would refuse a disk too small for all the features, and few are written.
            stack.enter_context(patch.object(Store, "get_free_space", lambda _: None))
            for module, name in (
                (scan, "check_images"),
                (duplicates, "compare_images"),
                (dictionary, "sample_templates"),
                (features, "code_images"),
            ):
                stack.enter_context(patch.object(module, name, self._create_stub(module, name)))
            yield

    def _create_stub(self, module: Any, name: str) -> Any:
        original = getattr(module, name)

        @wraps(original)  # so that it is pickled by name, as the real one is
        def stub(*arguments: Any) -> Any:
            return getattr(self, name)(original, *arguments)

        return stub

    def check_images(
        self, original: Any, namespace: Any, thumbnails: Any, sources: list[str]
    ) -> TimedResult:
        if not self._scanned_count:
            start = time.process_time()
            scans = [
                original(namespace, thumbnails, batch)
                for batch in split_into_batches(self.sample, len(sources))
            ]
            self._scan_seconds = (time.process_time() - start) / len(self.sample)
            self._rows = np.concatenate([batch_scan.rows for batch_scan in scans])
            self._keys = dict(zip(self.sample, scan.decode_hashes(self._rows["key"]), strict=True))
        image_indices = range(self._scanned_count, self._scanned_count + len(sources))
        self._scanned_count += len(sources)
        rows = self._rows[np.array(image_indices) % len(self.sample)]
        rows["key"] = rows["pixel_hash"] = [
            hashlib.sha256(b"%d" % image_index).hexdigest()[:24] + f"{image_index:08x}"
            for image_index in image_indices
        ]
        sample_indices = self._rng.integers(len(self.sample), size=(5, len(sources)))
        signatures, half = self._rows["signature"], THUMBNAIL_SIZE // 2
        rows["signature"] = signatures[sample_indices[4]]
        for quadrant, source_rows in enumerate(sample_indices[:4]):
            row_slice, column_slice = (
                slice(n * half, n * half + half) for n in divmod(quadrant, 2)
            )
            rows["signature"]["grey"][:, row_slice, column_slice] = signatures["grey"][
                source_rows, row_slice, column_slice
            ]
        return TimedResult(scan.ScanResults(rows, {}), self._scan_seconds * len(sources))

    def compare_images(self, original: Any, thumbnails: Any, pairs: list[Any]) -> list[bool]:
        """Compare the sample's files for the timing only: synthetic images never match."""
        real_pairs = [
            (*(image._replace(key=self._keys[image.source]) for image in images), transform)
            for *images, transform in pairs
        ]
        return [False] * len(original(thumbnails, real_pairs))

    def sample_templates(self, original: Any, *arguments: Any) -> Any:
        *shared, images = arguments
        return original(*shared, [(self._keys[path], path, pixels) for _, path, pixels in images])

    def code_images(
        self, original: Any, extractor: Any, namespaces: Any, items: list[Any]
    ) -> TimedResult:
        if not self._sample_arrays:
            self._encode_sample(original, extractor, namespaces, items)
        keys, block_index = [item.key for item in items], len(self._written_blocks)
        if block_index * len(items) < MAX_WRITTEN_IMAGES or len(items) != len(
            self._written_blocks[0].record["keys"]
        ):
            class_ids = np.array([int(key[-8:], 16) % self.class_count for key in keys])
            arrays = {name: self._synthesize_array(name, class_ids) for name in self._sample_arrays}
            block = namespaces.features.write_block(arrays, keys, **self._block_metadata)
        else:
            url, record = self._written_blocks[block_index % (MAX_WRITTEN_IMAGES // len(items))]
            block = Block(url, record | {"keys": keys})
        self._written_blocks.append(block)
        return TimedResult((block, {}), self._code_seconds * len(items))

    def _encode_sample(
        self, original: Any, extractor: Any, namespaces: Any, example_items: list[Any]
    ) -> None:
        items = [
            example_items[0]._replace(key=key, source=path) for path, key in self._keys.items()
        ]
        start = time.process_time()
        blocks = [
            original(extractor, namespaces, batch)[0]
            for batch in split_into_batches(items, len(example_items))
        ]
        self._code_seconds = (time.process_time() - start) / len(items)
        self._block_metadata = {key: blocks[0].record[key] for key in ("lengths", "made_by")}
        block_arrays = [block.read() for block in blocks]
        for name in block_arrays[0]:
            self._sample_arrays[name] = np.concatenate(
                [r[name] for r in block_arrays], int(name == "packed")
            )

    def _synthesize_array(self, name: str, class_ids: np.ndarray) -> np.ndarray:
        """`packed` is (segment, image, word), and `features` is (image, column)."""
        sample_array = self._sample_arrays[name]
        segment_count = (
            len(sample_array)
            if name == "packed"
            else -(-sample_array.shape[1] // SEGMENT_COLUMN_COUNT)
        )
        shape = segment_count, len(class_ids)
        prototype_rows = class_ids * CLASS_PROTOTYPE_COUNT + self._rng.integers(
            CLASS_PROTOTYPE_COUNT, size=shape
        )
        random_rows = self._rng.integers(len(self.sample), size=shape)
        rows = np.where(
            self._rng.random(shape) < CLASS_FEATURE_FRACTION,
            prototype_rows % len(self.sample),
            random_rows,
        )
        if name == "packed":
            return sample_array[np.arange(segment_count)[:, None], rows]
        return np.hstack(
            [
                sample_array[r, n * SEGMENT_COLUMN_COUNT : (n + 1) * SEGMENT_COLUMN_COUNT]
                for n, r in enumerate(rows)
            ]
        )
