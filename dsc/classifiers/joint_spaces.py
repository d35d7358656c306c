"""Joint spaces: a stacked ensemble of SVMs on random subsets, with a final SVM on their scores."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Protocol

import numpy as np
from pydantic import Field

from dsc._native.arrays import allocate_aligned, allocate_filled
from dsc._native.float16 import convert_to_float16, convert_to_float32
from dsc._native.jit import kernel
from dsc._native.simd import load_vector, make_zero_vector, store_vector
from dsc.batches import split_into_batches
from dsc.classifiers import linear
from dsc.classifiers.class_imbalance import is_imbalanced
from dsc.classifiers.dual import DualModel, HeldOutScores, extract_submatrix, sample_by_class
from dsc.classifiers.linear import (
    HeadSolution,
    TrainingCost,
    TrainingSet,
)
from dsc.classifiers.solver.conjugate_gradient import CgSolver
from dsc.classifiers.solver.features import InMemoryFeatures
from dsc.classifiers.solver.grams import compute_tile_slices
from dsc.classifiers.svm import Svm, SvmCost, SvmHead
from dsc.classifiers.working_set import train_on_working_sets
from dsc.features.coding.codes import Codes, concatenate_codes
from dsc.parallel import SERIAL_EXECUTOR, CompletedFuture, Executor, TaskFuture, add_terms
from dsc.types import Array

# Up to this many samples, the final SVMs are fastest in one task that shares a Gram matrix.
_MAX_SHARED_GRAM_SAMPLES = 4096
_CLASSES_PER_TASK = 8
_PANEL_ROW_COUNT = 32


# The final SVM's (class, stacked score) weights and (class,) biases, for a batch of classes.
FinalSvm = tuple[Array, Array]


class JointSpacesBackend(Protocol):
    """The solver-specific steps of `JointSpaces.fit_stages`."""

    def fit_first_stage(
        self, svm: Svm, subsets: list[Array]
    ) -> tuple[TaskFuture[Codes], list[TaskFuture[Array]]]:
        """Return the subsets' dual coefficients, and all samples' stacked scores in row blocks."""

    def standardize_scores(
        self, scores: TaskFuture[Array], mean: Array, scale: float
    ) -> TaskFuture[Array]:
        """Return `(scores - mean) * scale` for one block. May overwrite `scores`."""

    def fit_final_stage(
        self, svm: Svm, scores: list[TaskFuture[Array]]
    ) -> tuple[list[TaskFuture[FinalSvm]], HeldOutScores | None]:
        """Return the SVMs on the standardized `scores`, and their held-out scores if any."""


@dataclass(frozen=True)
class JointSpaces(SvmHead):
    """The two-stage ensemble. Both stages are linear, so they fold into one `DualModel`."""

    version: ClassVar[int] = 4

    C: SvmCost = 5.0
    spaces: Annotated[int, Field(ge=1, le=200, description="T, the number of joint spaces")] = 30
    share: Annotated[
        float, Field(ge=0.01, le=1, description="the share of each class's images in a joint space")
    ] = 0.3
    final_C: Annotated[
        float, Field(ge=1e-9, le=1e9, description="C of the SVM on the joint spaces' scores")
    ] = 1.0

    @property
    def first_stage_svm(self) -> Svm:
        """The SVM that is trained on each subset."""
        return Svm(self.C, squared=False)

    @property
    def final_stage_svm(self) -> Svm:
        return Svm(self.final_C)

    def fit(
        self,
        gram: Array | TaskFuture[Array],
        labels: Array,
        seed: int = 0,
        executor: Executor = SERIAL_EXECUTOR,
    ) -> DualModel:
        row_slices = compute_tile_slices(len(labels))
        if isinstance(gram, TaskFuture):
            row_blocks = [
                executor.submit(get_row_block, gram, row_slice) for row_slice in row_slices
            ]
        else:
            row_blocks = [executor.scatter_value(gram[row_slice]) for row_slice in row_slices]
        return self.fit_row_blocks(row_blocks, row_slices, labels, seed, executor)

    def fit_exact(self, data: TrainingSet) -> HeadSolution:
        if is_imbalanced(np.bincount(data.labels)):  # cross-validation needs the whole Gram matrix
            return super().fit_exact(data)
        row_blocks, row_slices = (
            data.gram_provider.submit_row_blocks(data.rows, data.weights),
            data.gram_provider.partition_rows(len(data.rows)),
        )
        with data.gram_provider.runner.open_stage(linear.TRAINING_CAPTION) as executor:
            return HeadSolution(
                self, self.fit_row_blocks(row_blocks, row_slices, data.labels, data.seed, executor)
            )

    def fit_iterative(
        self, solver: CgSolver, labels: Array, held_out_mask: Array, seed: int
    ) -> HeadSolution:
        backend = _IterativeBackend(solver, labels, held_out_mask)
        with solver.runner.open_iterative_stage(
            linear.TRAINING_CAPTION, linear.SVM_PASS_COUNT + self.spaces
        ):
            dual = self.fit_stages(backend, labels, np.flatnonzero(~held_out_mask), seed)
        return HeadSolution(self, dual)

    def estimate_exact_cost(self, sample_count: int, class_count: int) -> TrainingCost:
        cost, space_count, fraction = (
            super().estimate_exact_cost(sample_count, class_count),
            self.spaces,
            self.share,
        )
        worker_bytes = (
            int((2.5 + fraction**2) * 4 * sample_count**2)
            + 8 * space_count * sample_count * class_count
        )
        product_seconds = (
            fraction / linear.FLOAT_PRODUCT_RATE + 0.5 / linear.FEATURE_PRODUCT_RATE[16]
        )
        # Scoring uses the support vectors, and the final SVMs working sets: a quarter of the rows.
        scoring_seconds = space_count * class_count * sample_count**2 * product_seconds / 4
        seconds = cost.seconds * (1 + space_count * fraction**2) + scoring_seconds
        return cost._replace(worker_bytes=worker_bytes, seconds=seconds)

    def estimate_iterative_cost(
        self, sample_count: int, class_count: int, solver_cost: TrainingCost
    ) -> TrainingCost:
        cost = super().estimate_iterative_cost(sample_count, class_count, solver_cost)
        score_bytes = 8 * self.spaces * sample_count * class_count
        return TrainingCost(
            cost.client_bytes + score_bytes,
            cost.worker_bytes
            + 6 * min(int(self.share * sample_count), linear.MAX_GRAM_SAMPLES) ** 2,
            cost.disk_bytes + score_bytes,
            cost.seconds * (1 + self.spaces * self.share),
        )

    def fit_row_blocks(
        self,
        row_blocks: list[TaskFuture[Array]],
        row_slices: list[slice],
        labels: Array,
        seed: int,
        executor: Executor,
    ) -> DualModel:
        """Fit on the Gram matrix's `row_blocks`, which hold the rows in `row_slices`."""
        backend = _GramBackend(row_blocks, row_slices, labels, executor)
        return self.fit_stages(backend, labels, np.arange(len(labels)), seed, executor)

    def fit_stages(
        self,
        backend: JointSpacesBackend,
        labels: Array,
        train_rows: Array,
        seed: int,
        executor: Executor = SERIAL_EXECUTOR,
    ) -> DualModel:
        """Fit both stages with `backend`, and fold them. Subsets are drawn from `train_rows`."""
        subsets = [train_rows[subset] for subset in self.sample_subsets(labels[train_rows], seed)]
        first_stage_duals, scores = backend.fit_first_stage(self.first_stage_svm, subsets)
        mean, scale = _fit_standardization(executor, scores, np.bincount(labels))
        scores = [backend.standardize_scores(block, mean, scale) for block in scores]
        final_svms, held_out = backend.fit_final_stage(self.final_stage_svm, scores)
        dual = executor.submit(
            combine_stages, first_stage_duals, final_svms, mean, scale, len(labels)
        ).result()
        return dual._replace(held_out=held_out)

    def sample_subsets(self, labels: Array, seed: int) -> list[Array]:
        """Return the sorted indices of a class-stratified random subset for each space."""
        rng = np.random.default_rng(seed)
        return [sample_by_class(labels, self.share, rng) for _ in range(self.spaces)]


@dataclass(frozen=True)
class _GramBackend:
    """Exact solvers on a Gram matrix whose `row_blocks` are distributed over the workers."""

    row_blocks: list[TaskFuture[Array]]
    row_slices: list[slice]
    labels: Array
    executor: Executor

    def fit_first_stage(
        self, svm: Svm, subsets: list[Array]
    ) -> tuple[TaskFuture[Codes], list[TaskFuture[Array]]]:
        executor, row_blocks, duals = self.executor, self.row_blocks, list[TaskFuture[Codes]]()
        for worker_index, rows in enumerate(subsets, start=len(row_blocks)):
            gram_blocks = [
                executor.submit_to_worker(
                    index, extract_subset_block, row_block, self.row_slices[index], rows
                )
                for index, row_block in enumerate(row_blocks)
            ]
            duals.append(
                executor.submit_to_worker(
                    worker_index, train_joint_space, svm, gram_blocks, rows, self.labels[rows]
                )
            )
        del gram_blocks
        first_stage_duals = executor.submit(concatenate_codes, duals)
        return first_stage_duals, [
            executor.submit_to_worker(index, compute_stacked_scores, row_block, first_stage_duals)
            for index, row_block in enumerate(row_blocks)
        ]

    def standardize_scores(
        self, scores: TaskFuture[Array], mean: Array, scale: float
    ) -> TaskFuture[Array]:
        return self.executor.submit(standardize_to_float16, scores, mean, scale)

    def fit_final_stage(
        self, svm: Svm, scores: list[TaskFuture[Array]]
    ) -> tuple[list[TaskFuture[FinalSvm]], None]:
        class_indices = np.arange(self.labels.max() + 1)
        batch_size = (
            len(class_indices)
            if len(self.labels) <= _MAX_SHARED_GRAM_SAMPLES
            else _CLASSES_PER_TASK
        )
        final_svms = [
            self.executor.submit_round_robin(train_final_svms, svm, scores, self.labels, batch)
            for batch in split_into_batches(class_indices, batch_size)
        ]
        return final_svms, None


@dataclass(frozen=True)
class _IterativeBackend:
    """Joint spaces without a full Gram matrix. The first stage is checkpointed per subset."""

    solver: CgSolver
    labels: Array
    held_out_mask: Array  # rows in no subset, so that their final scores are unbiased

    def fit_first_stage(
        self, svm: Svm, subsets: list[Array]
    ) -> tuple[TaskFuture[Codes], list[TaskFuture[Array]]]:
        runner, duals, scores = self.solver.gram_provider.runner, [], []
        for subset in subsets:
            key = runner.compute_key(self.solver.key, self.labels, subset, svm)
            if checkpoint := runner.restore_checkpoint(key, 1):
                result = checkpoint[0].result()
            else:
                result = self._fit_subset(svm, subset)
                runner.save_checkpoint(key, [CompletedFuture(result)])
            duals.append(compress_coefficients(result["dual"], subset))
            scores.append(result["scores"])
        return CompletedFuture(concatenate_codes(duals)), [CompletedFuture(np.hstack(scores))]

    def standardize_scores(
        self, scores: TaskFuture[Array], mean: Array, scale: float
    ) -> TaskFuture[Array]:
        values = scores.result()
        values -= mean
        values *= scale
        return scores

    def fit_final_stage(
        self, svm: Svm, scores: list[TaskFuture[Array]]
    ) -> tuple[list[TaskFuture[FinalSvm]], HeldOutScores | None]:
        features, labels = scores[0].result(), self.labels
        gram_provider = replace(
            self.solver.gram_provider, table=InMemoryFeatures.from_array(features), cached=None
        )
        solver = linear.create_solver(
            svm, gram_provider, np.arange(len(labels)), np.ones(1), labels.max() + 1
        )
        dual = svm.run_solver(solver, labels, self.held_out_mask)
        return [CompletedFuture((dual.coefficients.T @ features, dual.bias))], dual.held_out

    def _fit_subset(self, svm: Svm, subset: Array) -> dict[str, Array]:
        """Return the subset's dual coefficients, and all samples' scores without the bias."""
        solver, gram_provider, class_count = (
            self.solver,
            self.solver.gram_provider,
            self.labels.max() + 1,
        )
        rows, labels = solver.rows[subset], self.labels[subset]
        if svm.is_exact(len(rows)):
            dual = svm.fit(
                gram_provider.submit_gram(rows, solver.weights),
                labels,
                executor=gram_provider.runner.executor,
            )
        else:
            subset_solver = linear.create_solver(
                svm, gram_provider, rows, solver.weights, class_count
            )
            dual = svm.run_solver(subset_solver, labels, np.zeros(len(rows), bool))
        padded = np.zeros((len(self.labels), class_count), np.float32)
        padded[subset] = dual.coefficients
        scores = solver.shards.gather_rows(
            np.asarray, solver.compute_scores(solver.shards.split_rows(padded))
        )
        return {"dual": dual.coefficients, "scores": scores - dual.coefficients.sum(axis=0)}


def _fit_standardization(
    executor: Executor, scores: list[TaskFuture[Array]], class_sizes: Array
) -> tuple[Array, float]:
    """Return the mean of the stacked `scores`, and a scale for the centred scores.

    The scale gives them a mean squared norm of 0.01 per class, and at least the reciprocal of the
    smallest class size. Below that bound, the final SVM's regularization outweighs the smallest
    class's samples, and its biases alone decide, in favour of the largest class.
    """
    total: TaskFuture[Any] = executor.reduce_tree(
        add_terms, (executor.submit(compute_moments, row_block) for row_block in scores)
    )
    sample_count, sums, sum_of_squares = total.result()
    mean = sums / sample_count
    squared_norm = max(0.01 * len(class_sizes), 1 / class_sizes.min())
    scale = float(squared_norm / max(sum_of_squares / sample_count - mean @ mean, 1e-12)) ** 0.5
    return mean.astype(np.float32), scale


def combine_stages(
    first_stage_duals: Codes,
    final_svms: list[FinalSvm],
    mean: Array,
    scale: float,
    sample_count: int,
) -> DualModel:
    """Return the `DualModel` over `sample_count` samples that is equivalent to both stages."""
    weights, biases = map(np.concatenate, zip(*final_svms, strict=True))
    final_weights = np.ascontiguousarray(weights.T * np.float32(scale))
    return DualModel(
        _multiply_sparse_transposed(first_stage_duals, final_weights, sample_count),
        biases - mean @ final_weights,
    )


def get_row_block(gram: Array, row_slice: slice) -> Array:
    return gram[row_slice]


def extract_subset_block(row_block: Array, row_slice: slice, rows: Array) -> Array:
    """Return the rows of the Gram matrix of `rows` that lie in `row_block`."""
    return extract_submatrix(
        row_block, rows[(rows >= row_slice.start) & (rows < row_slice.stop)] - row_slice.start, rows
    )


def train_joint_space(svm: Svm, gram_blocks: list[Array], rows: Array, labels: Array) -> Codes:
    return compress_coefficients(svm.fit(np.concatenate(gram_blocks), labels).coefficients, rows)


def compress_coefficients(coefficients: Array, rows: Array) -> Codes:
    """Convert the (row, class) `coefficients` of `rows` to a (class, sample) CSR matrix."""
    class_indices, support_indices = np.nonzero(coefficients.T)
    offsets = np.searchsorted(class_indices, np.arange(coefficients.shape[1] + 1))
    values = coefficients[support_indices, class_indices].astype(np.float32)
    return Codes(offsets, rows[support_indices].astype(np.int32), values)


def compute_stacked_scores(row_block: Array, first_stage_duals: Codes) -> Array:
    """Return (row, space × class) scores. The biases are omitted, as centring would remove them."""
    scores = np.empty((len(row_block), len(first_stage_duals.offsets) - 1), np.float32)
    _multiply_dense_sparse(np.ascontiguousarray(row_block, np.float32), first_stage_duals, scores)
    return scores


def train_final_svms(
    svm: Svm, scores: list[Array], labels: Array, class_batch: Array
) -> tuple[Array, Array]:
    """Return the weights and biases of the final SVMs for the consecutive classes `class_batch`.

    The summed first-stage scores select the initial working sets: the rows that score highest for a
    class are its likeliest support vectors.
    """
    class_count = labels.max() + 1
    columns = slice(class_batch[0], class_batch[-1] + 1)
    initial_scores = [
        convert_to_float32(block.reshape(len(block), -1, class_count)[..., columns]).sum(axis=1)
        for block in scores
    ]
    return train_on_working_sets(svm, scores, labels, class_batch, np.concatenate(initial_scores).T)


def compute_moments(scores: Array) -> tuple[int, Array, float]:
    """Return the row count, the column sums and the total sum of squares of `scores`."""
    sum_of_squares = np.einsum("ij,ij->", scores, scores, dtype=np.float64)
    return len(scores), scores.sum(axis=0, dtype=np.float64), float(sum_of_squares)


def standardize_to_float16(scores: Array, mean: Array, scale: float) -> Array:
    """Return `(scores - mean) * scale` in float16, as each final task receives all scores."""
    return np.concatenate(
        [
            convert_to_float16((batch - mean) * scale)
            for batch in split_into_batches(scores, _PANEL_ROW_COUNT)
        ]
    )


@kernel
def _multiply_dense_sparse(row_block: Array, duals: Codes, scores: Array) -> None:
    """Set `scores = row_block @ duals.T`. Rows are transposed in panels, for SIMD loads."""
    sample_count, last_row = row_block.shape[1], len(row_block) - 1
    panel, sums = (
        allocate_aligned((sample_count, _PANEL_ROW_COUNT), np.float32),
        allocate_aligned(_PANEL_ROW_COUNT, np.float32),
    )
    for start in range(0, len(row_block), _PANEL_ROW_COUNT):
        for sample in range(sample_count):
            for k in range(_PANEL_ROW_COUNT):
                panel[sample, k] = row_block[min(start + k, last_row), sample]
        for output in range(scores.shape[1]):
            total = make_zero_vector(panel, _PANEL_ROW_COUNT)
            for entry in range(duals.offsets[output], duals.offsets[output + 1]):
                column = load_vector(
                    panel, duals.indices[entry] * _PANEL_ROW_COUNT, _PANEL_ROW_COUNT
                )
                total = total + column * duals.values[entry]
            store_vector(sums, 0, total)
            for k in range(min(_PANEL_ROW_COUNT, len(row_block) - start)):
                scores[start + k, output] = sums[k]


@kernel
def _multiply_sparse_transposed(duals: Codes, weights: Array, sample_count: int) -> Array:
    """Return `duals.T @ weights`, which has `sample_count` rows."""
    total = allocate_filled((sample_count, weights.shape[1]), 0, np.float32)
    for output in range(len(weights)):
        for entry in range(duals.offsets[output], duals.offsets[output + 1]):
            sample, value = np.uint32(duals.indices[entry]), duals.values[entry]
            for k in range(weights.shape[1]):
                total[sample, k] += value * weights[output, k]
    return total
