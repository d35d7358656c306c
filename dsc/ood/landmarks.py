"""Count sketches of features, and a bounded set of training sketches (landmarks)."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from dsc.classifiers.dual import rank_in_class
from dsc.types import Array

SKETCH_WIDTH = 2048  # preserves the features' cosine similarities to about 0.02
DEFAULT_LANDMARK_COUNT = 512
MAX_LANDMARK_COUNT = 2048  # with many classes, each of which needs two
_RIDGE_PENALTY = 0.1


@dataclass(frozen=True, eq=False)
class CountSketch:
    """A count sketch: feature j is added to column j mod `max_width` with a pseudorandom sign."""

    max_width: ClassVar[int] = SKETCH_WIDTH

    lengths: tuple[int, ...]  # of the feature blocks
    weights: tuple[float, ...]  # of the feature blocks in the classifier's kernel

    @cached_property
    def _factors(self) -> Array:
        # SplitMix64, since saved models need a fixed stream, which NumPy does not guarantee.
        bits = np.arange(1, sum(self.lengths) + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
        bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9
        bits = (bits ^ bits >> 27) * 0x94D049BB133111EB
        scales = np.sqrt(self.weights).repeat(self.lengths)
        return np.where(bits >> 63, scales, -scales).astype(np.float32)

    def __call__(self, features: Array) -> Array:
        """Map (image, feature) rows to L2-normalized sketches of at most `max_width` columns."""
        width = min(self.max_width, len(self._factors))
        aligned_length = len(self._factors) // width * width
        folded = features[:, :aligned_length].reshape(len(features), -1, width)
        sketches = np.einsum(
            "ifw,fw->iw", folded, self._factors[:aligned_length].reshape(-1, width)
        )
        sketches[:, : len(self._factors) - aligned_length] += (
            features[:, aligned_length:] * self._factors[aligned_length:]
        )
        return _normalize_sketches(sketches)


@dataclass(frozen=True, eq=False)
class Landmarks:
    """The quantized sketches and labels of a sample of the training images."""

    sketches: Array  # (landmark, width) int8
    labels: Array

    @staticmethod
    def quantize_sketches(sketches: Array) -> Array:
        """Scale each row to a maximum magnitude of 127, and round it to int8."""
        max_magnitudes = np.abs(sketches).max(axis=1, keepdims=True)
        return np.rint(127 * sketches / np.maximum(max_magnitudes, 1e-9)).astype(np.int8)

    def compute_cosines(self, sketches: Array) -> Array:
        """Return cosine similarities of shape (image, landmark)."""
        return sketches @ self._unit_sketches.T

    def compute_similarities(self, sketches: Array, excluded_mask: Array | None = None) -> Array:
        """Return two similarities of each sketch to the landmarks, with shape (image, 2).

        They are the mean cosine with the two nearest landmarks, and the log of `k'(K + λI)⁻¹k`, the
        fraction that a ridge regression on all landmarks explains. Landmarks in `excluded_mask` are
        ignored.
        """
        compute_cosines = self.compute_cosines(sketches)
        coefficients = compute_cosines @ self._inverse_gram
        explained_fractions = np.einsum("il,il->i", coefficients, compute_cosines)
        if excluded_mask is not None and excluded_mask.any():
            excluded_block = self._inverse_gram[np.ix_(excluded_mask, excluded_mask)]
            explained_fractions -= (
                coefficients[:, excluded_mask]
                * np.linalg.solve(excluded_block, coefficients[:, excluded_mask].T).T
            ).sum(axis=1)
            compute_cosines[:, excluded_mask] = 0
        nearest_cosines = np.partition(compute_cosines, -2, axis=1)[:, -2:].mean(axis=1)
        return np.column_stack([nearest_cosines, np.log(explained_fractions.clip(0) + 1e-3)])

    @cached_property
    def _unit_sketches(self) -> Array:
        return _normalize_sketches(self.sketches.astype(np.float32))

    @cached_property
    def _inverse_gram(self) -> Array:
        gram = self._unit_sketches @ self._unit_sketches.T
        return np.linalg.inv(gram + _RIDGE_PENALTY * np.eye(len(gram)))


def sample_stratified(labels: Array, sample_size: int) -> Array:
    """Return sorted indices into `labels`, taken from the classes in round-robin order.

    A data set's rows are sorted by hash, so this is a random sample that spans few blocks.
    """
    return np.sort(np.argsort(rank_in_class(labels), kind="stable")[:sample_size])


def _normalize_sketches(rows: Array) -> Array:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-9)
