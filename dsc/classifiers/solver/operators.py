"""Linear operators for a weighted Gram matrix K, whose rows are sharded over the workers.

`MatrixFreeOperator` never forms K: with X the features, it computes `X (X' P)`. `DenseGramOperator`
stores K, which is cheaper for a bounded number of images in many classes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice, tee
from math import ceil, sqrt
from typing import Any, NamedTuple

import numpy as np

from dsc._native.simd import round_up
from dsc.batches import split_into_batches
from dsc.classifiers.solver.features import FeatureSource, FeatureValues, count_features
from dsc.classifiers.solver.grams import GramProvider, compute_gram_tile
from dsc.classifiers.solver.scaled_float16 import ScaledFloat16
from dsc.features.coding.quantization import QuantizedMatrix
from dsc.parallel import Executor, TaskFuture, add_terms, bind_arguments, gather_results
from dsc.types import Array

MIN_SHARD_ROW_COUNT = 4096
# If a worker's features exceed this, each pass reads them from the cache again.
MAX_WORKER_FEATURE_BYTES = 1_200_000_000
_BATCH_BYTES = 2**27  # of one chunk's rows per load
# Up to this many outputs the primal weights are small, and a task processes all the columns.
_MAX_FULL_ROW_OUTPUTS = 32


class LoadedSegment(NamedTuple):
    """A loaded submatrix of a shard, within one feature block, and that block's kernel weight."""

    rows: slice
    columns: slice
    weight: float
    values: FeatureValues


@dataclass(frozen=True, eq=False)
class FeatureTile:
    """A subset of a shard's column chunks. Iteration loads them in batches of rows."""

    shard: FeatureSource
    chunks: list[int]
    weights: Array

    def __iter__(self) -> Iterator[LoadedSegment]:
        for chunk_index in self.chunks:
            segments = self.shard.chunks[chunk_index]
            width = sum(columns.stop - columns.start for _, columns in segments)
            batch_size = max(_BATCH_BYTES // compute_loaded_bytes(width, self.shard.bits), 1)
            for start in range(0, len(self.shard), batch_size):
                rows = slice(start, start + batch_size)
                loaded = self.shard.load(np.arange(len(self.shard))[rows], chunk_index)
                for (block_index, columns), values in zip(segments, loaded, strict=True):
                    if self.weights[block_index]:
                        yield LoadedSegment(rows, columns, float(self.weights[block_index]), values)


# The (column, output) terms of `X' P`, keyed by their segment's first column. Those that will be
# quantized to one digit are transferred transposed, as `ScaledFloat16`.
PrimalSums = dict[int, Any]
_BIAS_KEY = -1  # the key of the column of ones that models the bias


def compute_loaded_bytes(value_count: int, bits: int) -> int:
    """Return the memory in bytes that `value_count` features of one row take once loaded."""
    return -(-value_count // 4) if bits == 2 else 4 * value_count


def compute_shard_slices(
    row_count: int, output_count: int = 1, min_shard_size: int | None = None
) -> list[slice]:
    """Partition `row_count` rows into shards.

    Each shard adds tasks and one copy of the weights to every pass. So beyond the first few, the
    shards' number and size both grow with the square root of `row_count`. The number is 1 or even,
    which balances the load on two cores.
    """
    linear_growth_limit = 16 if output_count <= _MAX_FULL_ROW_OUTPUTS else 3
    max_shard_count = row_count / (min_shard_size or MIN_SHARD_ROW_COUNT)
    shard_count = ceil(min(max_shard_count, sqrt(linear_growth_limit * max_shard_count)))
    shard_size = -(-row_count // (round_up(shard_count, 2) if shard_count > 1 else 1))
    return [
        slice(start, min(start + shard_size, row_count))
        for start in range(0, row_count, shard_size)
    ]


class MatrixFreeOperator:
    """The weighted Gram matrix of `rows`, applied by passes over the features.

    `weights` has shape (block,), and the factors P have about `output_count` columns. For products
    with 2-bit features, P is quantized to `digit_count` 8-bit digits. One digit takes half the time
    of two, with an error of 1%.
    """

    def __init__(
        self,
        gram_provider: GramProvider,
        rows: Array,
        weights: Array,
        output_count: int,
        digit_count: int = 2,
    ) -> None:
        self.table, self.rows, self.weights, self.output_count = (
            gram_provider.table,
            rows,
            weights,
            output_count,
        )
        self.executor, self.shard_slices = (
            gram_provider.runner.executor,
            compute_shard_slices(len(rows), output_count),
        )
        self.digit_count = digit_count

    @cached_property
    def _feature_tiles(self) -> list[list[TaskFuture[Iterable[LoadedSegment]]]]:
        """The tiles by chunk group, then by shard. They are preloaded if they fit in memory."""
        feature_bytes = len(self.rows) * compute_loaded_bytes(
            count_features(self.table), self.table.bits
        )
        by_chunk = self.output_count > _MAX_FULL_ROW_OUTPUTS
        tiles = _create_tiles(self.table, self.rows, self.shard_slices, self.weights, by_chunk)
        worker_count = min(self.executor.slot_count, len(tiles) * len(self.shard_slices))
        preload, shard_count = (
            feature_bytes <= MAX_WORKER_FEATURE_BYTES * worker_count,
            len(self.shard_slices),
        )
        return [
            [
                self.executor.submit_to_worker(worker_index, load_tile, preload, tile)
                for worker_index, tile in enumerate(group, group_index * shard_count)
            ]
            for group_index, group in enumerate(tiles)
        ]

    def submit_columns(self, column_indices: Array) -> list[TaskFuture[Array]]:
        """Return each shard's rows of `K[:, column_indices]`."""
        # Accessing the tiles starts loading them on the shards' workers, in the background.
        executor, shard_tiles = self.executor, self._feature_tiles[0]
        compute_kernel = partial(
            compute_landmark_kernel, self.weights, self.table.take(self.rows[column_indices])
        )
        # Use several tasks per shard, because this is the solver's longest step.
        row_batches = [
            split_into_batches(self.rows[shard], MIN_SHARD_ROW_COUNT // 4)
            for shard in self.shard_slices
        ]
        feature_batches = (
            self.table.take(rows) for shard_batches in row_batches for rows in shard_batches
        )
        products = executor.map_futures(compute_kernel, feature_batches, placement="free")
        return [
            executor.submit_to_worker(
                shard_index, np.concatenate, list(islice(products, len(row_batches[shard_index])))
            )
            for shard_index in range(len(shard_tiles))
        ]

    def submit_product(self, factors: list[TaskFuture[Array]]) -> list[TaskFuture[Array]]:
        """Return `(K + 1) @ P`, where P is `factors`. Both are sharded (row, output) arrays."""
        executor, products = self.executor, []
        sums: list[TaskFuture[PrimalSums]] = []
        for tiles in self._feature_tiles:
            pairs = zip(tiles, factors, strict=True)
            partial_sums = (
                executor.submit(compute_primal_term, pair, self.digit_count, not sums)
                for pair in pairs
            )
            sums.append(executor.reduce_tree(add_primal_terms, partial_sums))
        # Submit one shard at a time, so that few terms are in memory before their reduction.
        for shard_index, shard in enumerate(self.shard_slices):
            row_count = shard.stop - shard.start
            terms = (
                executor.submit(
                    compute_score_term,
                    primal_sum,
                    (tiles[shard_index], row_count),
                    self.digit_count,
                )
                for primal_sum, tiles in zip(sums, self._feature_tiles, strict=True)
            )
            products.append(executor.reduce_tree(add_terms, terms))
        return products


class DenseGramOperator:
    """The weighted Gram matrix of `rows`, computed once and kept on the workers in row blocks."""

    def __init__(self, gram_provider: GramProvider, rows: Array, weights: Array) -> None:
        self.gram_provider, self.rows, self.weights = gram_provider, rows, weights
        self.executor, self.shard_slices = (
            gram_provider.runner.executor,
            gram_provider.partition_rows(len(rows)),
        )

    @cached_property
    def _row_blocks(self) -> list[TaskFuture[Array]]:
        return self.gram_provider.submit_row_blocks(self.rows, self.weights)

    def submit_columns(self, column_indices: Array) -> list[TaskFuture[Array]]:
        return [
            self.executor.submit(np.take, row_block, column_indices, 1)
            for row_block in self._row_blocks
        ]

    def submit_product(self, factors: list[TaskFuture[Array]]) -> list[TaskFuture[Array]]:
        factors = self.executor.join_in_groups(np.concatenate, factors)
        return [
            self.executor.submit(multiply_row_block, row_block, factors)
            for row_block in self._row_blocks
        ]


def compute_primal_weights(
    executor: Executor, table: FeatureSource, rows: Array, weights: Array, coefficients: Array
) -> Array:
    """Convert the (row, output) dual `coefficients` of `rows` to (feature, output) weights."""
    totals = _submit_chunk_sums(executor, table, rows, weights, coefficients)
    primal = np.zeros((count_features(table), coefficients.shape[1]), np.float32)
    for total in totals:
        for start, sums in total.result().items():
            primal[start : start + len(sums)] = sums
    return primal


def compute_primal_scores(
    executor: Executor,
    table: FeatureSource,
    rows: Array,
    weights: Array,
    coefficients: Array,
    test_rows: Array,
) -> Array:
    """Return the (test row, output) scores under the dual `coefficients` of `rows`, without bias.

    The primal weights stay on the workers, in chunks.
    """
    totals = _submit_chunk_sums(executor, table, rows, weights, coefficients)
    shard_slices = _partition_chunk_rows(table, len(test_rows), 1)
    shard_sizes = [row_slice.stop - row_slice.start for row_slice in shard_slices]
    terms = [
        executor.map_futures(
            bind_arguments(compute_score_term, total), list(zip(tiles, shard_sizes, strict=True))
        )
        for total, tiles in zip(
            totals, _create_tiles(table, test_rows, shard_slices, weights, True), strict=True
        )
    ]
    scores = [
        executor.reduce_tree(add_terms, shard_terms) for shard_terms in zip(*terms, strict=True)
    ]
    return np.concatenate(gather_results(scores))


def _submit_chunk_sums(
    executor: Executor, table: FeatureSource, rows: Array, weights: Array, coefficients: Array
) -> list[TaskFuture[PrimalSums]]:
    """Return `X' coefficients`, times the kernel weights, as one future per chunk."""
    shard_slices = _partition_chunk_rows(table, len(rows), coefficients.shape[1])
    factors = [executor.scatter_value(coefficients[row_slice]) for row_slice in shard_slices]
    terms = (
        (
            executor.submit_round_robin(compute_primal_term, pair)
            for pair in zip(tiles, factors, strict=True)
        )
        for tiles in _create_tiles(table, rows, shard_slices, weights, by_chunk=True)
    )
    return [executor.reduce_tree(add_primal_terms, chunk_terms) for chunk_terms in terms]


def _partition_chunk_rows(table: FeatureSource, row_count: int, output_count: int) -> list[slice]:
    """Return the shard slices, which are smaller if there are few chunks, for enough tasks."""
    return compute_shard_slices(
        row_count,
        output_count,
        MIN_SHARD_ROW_COUNT if len(table.chunks) > 3 else MIN_SHARD_ROW_COUNT // 2,
    )


def _create_tiles(
    table: FeatureSource, rows: Array, shard_slices: list[slice], weights: Array, by_chunk: bool
) -> list[Iterable[FeatureTile]]:
    """Return lazy tiles by chunk group, then by shard. Each blocks until its images are encoded."""
    used_chunks = [
        chunk_index
        for chunk_index, segments in enumerate(table.chunks)
        if any(weights[block_index] for block_index, _ in segments)
    ]
    groups = [[chunk_index] for chunk_index in used_chunks] if by_chunk else [used_chunks]
    shard_iterators = tee((table.take(rows[row_slice]) for row_slice in shard_slices), len(groups))
    return [
        map(partial(FeatureTile, chunks=group, weights=weights), group_shards)
        for group, group_shards in zip(groups, shard_iterators, strict=True)
    ]


def multiply_row_block(row_block: Array, factors: list[Array]) -> Array:
    """Return `(row_block + 1) @ P`, where `factors` are the row blocks of P."""
    stacked_factors = np.concatenate(factors)
    return row_block @ stacked_factors + stacked_factors.sum(axis=0, dtype=np.float64).astype(
        np.float32
    )


def load_tile(preload: bool, tile: FeatureTile) -> Iterable[LoadedSegment]:
    return list(tile) if preload else tile


def compute_landmark_kernel(weights: Array, landmarks: FeatureSource, rows: FeatureSource) -> Array:
    return compute_gram_tile("linear", weights, (rows, landmarks))[0]


def compute_primal_term(
    pair: tuple[Iterable[LoadedSegment], Array], digit_count: int = 2, bias: bool = False
) -> PrimalSums:
    """Return a tile's term of `X' P`, times the kernel weights. `pair` is the tile and P.

    With `bias`, X has an additional column of ones.
    """
    (tile, factors), sums, quantized_starts = pair, PrimalSums(), set()
    for rows, columns, weight, values in tile:
        weighted_factors = factors[rows] * np.float32(weight)
        if isinstance(values, QuantizedMatrix):
            term = values.multiply_transposed(weighted_factors, digit_count)
            quantized_starts.add(columns.start)
        else:
            term = (weighted_factors.T @ values).T
        sums[columns.start] = term + sums[columns.start] if columns.start in sums else term
    if digit_count == 1:
        sums |= {start: ScaledFloat16.from_array(sums[start].T) for start in quantized_starts}
    if bias:
        sums[_BIAS_KEY] = factors.sum(axis=0, dtype=np.float64, keepdims=True)
    return sums


def add_primal_terms(terms: list[PrimalSums]) -> PrimalSums:
    sums = PrimalSums()
    for start, first_term in terms[0].items():
        total = add_terms([_decompress_sums(term[start]) for term in terms])
        sums[start] = (
            ScaledFloat16.from_array(total.T) if isinstance(first_term, ScaledFloat16) else total
        )
    return sums


def compute_score_term(
    sums: PrimalSums, tile_and_row_count: tuple[Iterable[LoadedSegment], int], digit_count: int = 2
) -> Array:
    """Return a tile's (row, output) term of `X W`, where W is `sums`."""
    (tile, row_count), sums = (
        tile_and_row_count,
        {start: _decompress_sums(term) for start, term in sums.items()},
    )
    scores = np.zeros((row_count, next(iter(sums.values())).shape[1]), np.float32)
    scores += sums.get(_BIAS_KEY, 0)
    for rows, columns, _, values in tile:
        weights = sums[columns.start]
        if isinstance(values, QuantizedMatrix):
            scores[rows] += values.multiply_weights(weights, digit_count)
        else:
            scores[rows] += values @ weights
    return scores


def _decompress_sums(sums: Array | ScaledFloat16) -> Array:
    return sums.decode_rows().T if isinstance(sums, ScaledFloat16) else sums
