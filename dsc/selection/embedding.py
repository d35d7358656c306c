"""Compact embeddings of features: a count sketch, then kernel PCA on a sample of the images."""

from collections.abc import Sequence
from typing import ClassVar, NamedTuple

import numpy as np

from dsc.classifiers.rotation_invariance import PRETRAINED_WEIGHT_FRACTION
from dsc.features.blocks import FeatureBlock
from dsc.features.coding.pca import normalize_rows
from dsc.ood.landmarks import CountSketch
from dsc.types import Array

MAX_COMPONENT_COUNT = 192
_WHITENING_EXPONENT = 0.25  # each component is divided by its standard deviation to this power
_MIN_EIGENVALUE = 1e-5  # for unit-length sketches; smaller ones are rounding errors


class WideCountSketch(CountSketch):
    """A count sketch whose noise is too low to reduce a classifier's accuracy."""

    max_width: ClassVar[int] = 16_384


def create_sketcher(blocks: Sequence[FeatureBlock]) -> WideCountSketch:
    """Return the sketch that weights `blocks` equally, except that pretrained ones dominate."""
    is_pretrained = np.array([block.pretrained for block in blocks])
    fractions = np.where(is_pretrained, PRETRAINED_WEIGHT_FRACTION, 1 - PRETRAINED_WEIGHT_FRACTION)
    weights = fractions / np.bincount(is_pretrained)[is_pretrained.astype(int)]
    return WideCountSketch(tuple(block.length for block in blocks), tuple(weights.tolist()))


class Projection(NamedTuple):
    """An affine map from sketches to partly whitened principal components, largest first."""

    axes: Array  # (sketch column, component)
    offsets: Array  # (component,)

    def embed_sketches(self, sketches: Array) -> Array:
        """Map (image, column) `sketches` to (image, component) rows of unit length.

        Each row is multiplied separately, so its rounding does not depend on the others.
        """
        return normalize_rows(np.vecmat(sketches, self.axes) - self.offsets)


def fit_projection(sketches: Array) -> tuple[Projection, Array]:
    """Fit PCA to the (image, column) `sketches` of a sample, and return it with their embeddings.

    With far more columns than images, each axis contains the noise of the sample's own images, so
    these would project differently from all others. In their embeddings, an image's inner product
    with itself is therefore replaced by that with its nearest neighbour.
    """
    mean = sketches.mean(axis=0)
    centred = sketches - mean
    gram = (centred @ centred.T).astype(np.float64)
    eigenvalues, eigenvectors = (values[..., ::-1] for values in np.linalg.eigh(gram))
    component_count = np.clip(np.sum(eigenvalues > _MIN_EIGENVALUE), 1, MAX_COMPONENT_COUNT)
    coefficients = eigenvectors[:, :component_count] / np.sqrt(
        eigenvalues[:component_count].clip(_MIN_EIGENVALUE)
    )
    np.fill_diagonal(gram, 0)
    np.fill_diagonal(gram, gram.max(axis=1))
    coefficients /= (gram @ coefficients).std(axis=0).clip(1e-3) ** _WHITENING_EXPONENT
    axes = centred.T @ coefficients.astype(np.float32)
    return Projection(axes, mean @ axes), normalize_rows((gram @ coefficients).astype(np.float32))
