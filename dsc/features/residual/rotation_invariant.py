"""Residual channels that are invariant to 90° rotations, by canonicalizing each patch's pose."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import Field

from dsc._native.arrays import allocate_aligned, view_as_dtype
from dsc._native.jit import kernel
from dsc._native.simd import TILE_LANES, find_first_equal, load_vector, reduce_max
from dsc.features.blocks import FeatureBlock
from dsc.features.coding.base import Arrays, Projector
from dsc.features.coding.codes import Codes
from dsc.features.coding.pca import fit_pca, normalize_rows
from dsc.features.descriptors.geometry import (
    POSE_MATRICES,
    ROTATION_COUNT,
    compute_pose_permutations,
)
from dsc.features.descriptors.patches import Patches
from dsc.features.residual.axes import QuantizedAxes, round_axes
from dsc.features.residual.channel import ResidualChannel, canonicalize_rows
from dsc.features.residual.moments import CodedPatches, PoolingLevelFields
from dsc.types import Array

_PCA_SAMPLE_SIZE = 1500  # training descriptors, for the orientation axis and the PCA
_KMEANS_START_COUNT, _KMEANS_ITERATION_COUNT = 3, 12
_POSE_COUNT = len(POSE_MATRICES)
_POSE_MASK = _POSE_COUNT - 1
# A flat patch is equal in every pose, so its position breaks the tie. Shape: (y or x, pose).
_TIE_BREAK_WEIGHTS = np.ascontiguousarray((np.array([0.02, 0.01], np.float32) @ POSE_MATRICES).T)


@dataclass(frozen=True)
class RotationInvariantChannel(ResidualChannel):
    """A residual channel that first transforms each patch and its position to a canonical pose.

    Of the eight poses (90° rotations, mirrored or not), the canonical one maximizes the patch's dot
    product with a learned orientation axis. Rotating the image changes the poses but not the rows,
    so `levels`, which pool only the rows, give rotation-invariant blocks. `upright_levels` pool the
    same codes by image position and by rotation, for classes that have a canonical orientation:
    each atom then acts as four.
    """

    version: ClassVar[int] = 2

    quantize_axes: Literal[True] = True  # so that equivalent poses tie exactly
    upright_levels: Annotated[tuple[PoolingLevelFields, ...], Field(max_length=8)] = ()

    @property
    def parts(self) -> tuple[FeatureBlock, ...]:
        name, atom_count = self.name, self.coder.atoms
        invariant = self._list_blocks(name, self.levels, atom_count, rotation_invariant=True)
        return invariant + self._list_blocks(
            f"upright {name}",
            self.upright_levels,
            ROTATION_COUNT * atom_count,
            rotation_invariant=False,
        )

    def select_blocks(self, is_used: Sequence[bool]) -> RotationInvariantChannel:
        """Return the channel without its upright levels, if none of their blocks `is_used`."""
        invariant_count = sum(bool(block.rotation_invariant) for block in self.parts)
        return self if any(is_used[invariant_count:]) else replace(self, upright_levels=())

    def fit_projection(self, sample: Patches) -> tuple[Arrays, Array]:
        """Fit the orientation axis and the PCA whitening, and project the training descriptors."""
        posed = (
            sample.values[:_PCA_SAMPLE_SIZE]
            .take(compute_pose_permutations(self.descriptor), axis=1)
            .astype(np.float32)
        )
        pca = fit_pca(posed.reshape(-1, posed.shape[2]), self.component_count)
        axes, _ = self._whiten(pca.axes, pca.deviations)
        orientation_axis = round_axes(_fit_orientation_axis(posed - pca.mean))
        arrays = {"axes": axes, "origin": pca.mean @ axes, "facing": orientation_axis}
        return arrays, self.project_patches(arrays, sample)

    def create_projector(self, arrays: Arrays) -> Projector:
        permutations, origin = compute_pose_permutations(self.descriptor), arrays["origin"]
        shapes = (*arrays["facing"].shape, *origin.shape), arrays["axes"].shape
        if set(shapes) != {(permutations.shape[1], self.component_count)}:
            raise ValueError(
                "The whitening's arrays must match the descriptor and component_count."
            )
        orientation_axes = QuantizedAxes(
            arrays["facing"][np.argsort(permutations, axis=1).T], TILE_LANES
        )
        axes, signs = (
            QuantizedAxes(arrays["axes"], self._padded_width, permutations),
            np.ones_like(origin),
        )

        def project(patches: Patches) -> Array:
            values, positions = patches
            poses, offsets = _select_poses(
                orientation_axes.project_rows(values), positions, float(self.position_weight)
            )
            return canonicalize_rows(axes.project_rows(values, poses), origin, signs, offsets)

        return project

    def pool_codes(self, arrays: Arrays, rows: Array, codes: Codes, positions: Array) -> Array:
        poses = rows.view(np.int32)[:, -1] & _POSE_MASK
        coded_patches = CodedPatches(
            rows, codes, _transform_positions(positions, poses), np.zeros(len(rows), bool)
        )
        invariant_features = self._pool_levels(self.levels, arrays, coded_patches)
        if not self.upright_levels:
            return invariant_features
        coded_patches = CodedPatches(
            rows, codes, positions, poses >= ROTATION_COUNT, poses & ROTATION_COUNT - 1
        )
        return np.concatenate(
            [invariant_features, self._pool_levels(self.upright_levels, arrays, coded_patches)]
        )


def _fit_orientation_axis(posed: Array) -> Array:
    """Return the unit vector that best separates poses, from (patch, pose, dimension) data.

    `posed` must be centred. This is k-means whose eight centroids are the poses of one vector.
    """
    posed = normalize_rows(posed)
    posed -= posed.mean(axis=1, keepdims=True)  # the pose-invariant part is uninformative
    patch_indices, centroids = np.arange(len(posed)), []
    for start in np.argsort(-np.linalg.norm(posed[:, 0], axis=1), kind="stable")[
        :_KMEANS_START_COUNT
    ]:
        centroid = posed[start, 0]
        for _ in range(_KMEANS_ITERATION_COUNT):
            similarities = posed.reshape(-1, len(centroid)) @ centroid
            centroid = posed[
                patch_indices, similarities.reshape(len(posed), -1).argmax(axis=1)
            ].mean(axis=0)
        centroids.append(centroid)
    return normalize_rows(max(centroids, key=lambda centroid: float(centroid @ centroid)))


@kernel
def _select_poses(similarities: Array, positions: Array, weight: float) -> tuple[Array, Array]:
    """Return each patch's most similar pose, and its weighted (y, x) offset in that pose.

    Offsets are from the image centre. The lowest three bits of x encode the pose, for pooling.
    """
    poses, offsets = (
        allocate_aligned(len(similarities), np.int32),
        allocate_aligned((len(similarities), 2), np.float32),
    )
    bits, half, scale = view_as_dtype(offsets, np.int32), np.float32(0.5), np.float32(weight)
    for i in range(len(similarities)):
        y, x = positions[i, 0] - half, positions[i, 1] - half
        scores = load_vector(similarities, i * TILE_LANES, _POSE_COUNT)
        scores = (
            scores
            + load_vector(_TIE_BREAK_WEIGHTS, 0, _POSE_COUNT) * y
            + load_vector(_TIE_BREAK_WEIGHTS, _POSE_COUNT, _POSE_COUNT) * x
        )
        pose = find_first_equal(scores, reduce_max(scores)) & _POSE_MASK
        poses[i], offsets[i, 0] = (
            pose,
            scale * (POSE_MATRICES[pose, 0, 0] * y + POSE_MATRICES[pose, 0, 1] * x),
        )
        # Setting the pose bits of a zero would create a subnormal number, which is slow.
        x_offset = scale * (POSE_MATRICES[pose, 1, 0] * y + POSE_MATRICES[pose, 1, 1] * x)
        x_offset = np.float32(x_offset if abs(x_offset) > 1e-12 else 1e-12)
        bits[i, 1] = x_offset.view(np.int32) & ~_POSE_MASK | pose
    return poses, offsets


@kernel
def _transform_positions(positions: Array, poses: Array) -> Array:
    transformed, half = allocate_aligned((len(poses), 2), np.float32), np.float32(0.5)
    for i in range(len(poses)):
        y, x = positions[i, 0] - half, positions[i, 1] - half
        for axis in range(2):
            transformed[i, axis] = (
                half + POSE_MATRICES[poses[i], axis, 0] * y + POSE_MATRICES[poses[i], axis, 1] * x
            )
    return transformed
