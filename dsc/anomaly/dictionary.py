"""A dictionary of normal patches, in a partly whitened principal subspace."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from dsc._native.jit import kernel
from dsc.anomaly.coding import VECTOR_WIDTH, compute_llc_costs, select_coreset
from dsc.errors import InputError
from dsc.features.coding.neighbours import find_nearest_euclidean
from dsc.features.coding.pca import fit_pca, pad_columns
from dsc.features.coding.products import PackedOperand
from dsc.features.descriptors.geometry import POSE_MATRICES, ROTATION_COUNT
from dsc.types import Array

NEIGHBOUR_COUNT = 5
_RIDGE = 1e-3
_SUBSPACE_DISTANCE_WEIGHT = 0.1  # of its square, which in normal patches is mostly noise
_FLOOR_QUANTILE = 0.75  # of the typical residuals, so that noise on a flat surface stays small
_MIN_RESIDUAL = 1e-4
_MIN_DEVIATION = 1e-4  # along a principal axis; bounds the whitening of constant images
# Rotation is ignored if rotated normal patches cost at most this many times the upright ones.
_MAX_ROTATED_COST_RATIO = 1.25
_ROTATION_TEST_COUNT = 4000  # patches


@dataclass(frozen=True, eq=False)
class PatchDictionary:
    """Atoms, and the transformation of a descriptor to their space.

    Parameters
    ----------
    mean : array of shape (dimension,)
    axes : array of shape (dimension, component)
        Orthonormal principal axes, and zero columns as padding.
    scales : array of shape (component,)
        The whitening. The last also applies to the distance from the subspace.
    atoms : array of shape (atom, component)
    typical_residuals : array of shape (atom,)
        The residual of the normal patches near each atom, plus a floor that all atoms share.
    pose_axis : array of shape (dimension,), optional
        If given, a patch is first rotated and mirrored to maximize its product with this.
    """

    version: ClassVar[int] = 1
    libraries: ClassVar[tuple[str, ...]] = ("numba", "numpy")

    mean: Array
    axes: Array
    scales: Array
    atoms: Array
    typical_residuals: Array
    pose_axis: Array | None = None

    def __getstate__(self) -> dict[str, Any]:
        """Omit the cached index, whose layout is specific to this CPU."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def check_together(self) -> None:
        atom_count, component_count = self.atoms.shape
        if not atom_count or component_count % VECTOR_WIDTH or self.atoms.dtype != np.float32:
            raise InputError(
                f"the atoms are {self.atoms.dtype} of shape {self.atoms.shape}, expected float32 "
                f"rows whose length is a multiple of {VECTOR_WIDTH}"
            )

    def project(self, values: Array, permutations: Array | None) -> tuple[Array, Array]:
        """Return the (patch, component) points, and their squared distances from the subspace.

        `permutations` (pose, dimension) are those of the descriptor that gave `values`.
        """
        if self.pose_axis is not None:
            assert permutations is not None
            values = _canonicalize_poses(values, permutations, self.pose_axis)
        centred = values - self.mean
        points = centred @ self.axes
        distances = np.vecdot(centred, centred) - np.vecdot(points, points)
        points = np.ascontiguousarray(points * self.scales, np.float32)
        return points, np.maximum(distances, 0) * (_SUBSPACE_DISTANCE_WEIGHT * self.scales[-1] ** 2)

    def compute_residuals(self, values: Array, permutations: Array | None) -> Array:
        """Return the (patch,) residual norms of float32 `values`, relative to the typical ones."""
        points, distances = self.project(values, permutations)
        neighbours = find_nearest_euclidean(*self._index, points, NEIGHBOUR_COUNT)
        residuals = np.sqrt(compute_llc_costs(points, self.atoms, neighbours, _RIDGE) + distances)
        return residuals / self.typical_residuals[neighbours.T].mean(axis=0)

    def select_atoms(self, points: Array, atom_count: int) -> PatchDictionary:
        """Return a copy whose atoms are a coreset of the projected normal `points`."""
        indices = np.unique(select_coreset(points, atom_count))
        dictionary = replace(self, atoms=points[indices])
        nearest = find_nearest_euclidean(*dictionary._index, points, NEIGHBOUR_COUNT + 1)
        neighbours = nearest[:, :NEIGHBOUR_COUNT]
        others = neighbours.copy()
        if nearest.shape[1] > NEIGHBOUR_COUNT:
            others[indices] = nearest[indices, 1:]  # an atom would reconstruct itself
        residuals = np.sqrt(compute_llc_costs(points, dictionary.atoms, others, _RIDGE))
        sums, counts = (
            np.bincount(neighbours.ravel(), weights, len(indices))
            for weights in (residuals.repeat(neighbours.shape[1]), None)
        )
        means = sums / np.maximum(counts, 1)
        floor = np.quantile(means[neighbours].mean(axis=1), _FLOOR_QUANTILE) + _MIN_RESIDUAL
        return replace(dictionary, typical_residuals=(means + floor).astype(np.float32))

    @cached_property
    def _index(self) -> tuple[PackedOperand, Array]:
        return PackedOperand(self.atoms), np.vecdot(self.atoms, self.atoms) / 2


def learn_dictionaries(
    values: Array,
    subsets: Sequence[Array],
    permutations: Array | None,
    component_count: int,
    atom_count: int,
) -> list[PatchDictionary]:
    """Learn one dictionary for each subset of the normal patches.

    Parameters
    ----------
    values : float32 array of shape (patch, dimension)
    subsets : sequence of bool arrays of shape (patch,)
        The first must leave out whole images, which decide whether rotation matters.
    permutations : array of shape (pose, dimension), optional
        The descriptor's pose permutations. Without them, rotation always matters.
    component_count, atom_count : int
        The size of each dictionary.
    """

    def learn_atoms(mask: Array, pose_axis: Array | None) -> PatchDictionary:
        dictionary = _fit_subspace(values[mask], permutations, pose_axis, component_count)
        return dictionary.select_atoms(
            dictionary.project(values[mask], permutations)[0], atom_count
        )

    upright = learn_atoms(subsets[0], None)
    if permutations is None or _is_rotation_detected(upright, values[~subsets[0]], permutations):
        return [upright, *(learn_atoms(mask, None) for mask in subsets[1:])]
    pose_axis = _fit_pose_axis(values, permutations)
    return [learn_atoms(mask, pose_axis) for mask in subsets]


def _fit_subspace(
    values: Array, permutations: Array | None, pose_axis: Array | None, component_count: int
) -> PatchDictionary:
    """Return a dictionary without atoms. Each axis is divided by the root of its deviation."""
    if pose_axis is not None:
        assert permutations is not None
        values = _canonicalize_poses(values, permutations, pose_axis)
    mean, axes, deviations = fit_pca(values, component_count)
    padding = -len(deviations) % VECTOR_WIDTH
    scales = np.pad(np.maximum(deviations, _MIN_DEVIATION) ** -0.5, (0, padding), "edge")
    return PatchDictionary(
        mean, pad_columns(axes, len(scales)), scales, axes[:0], scales[:0], pose_axis
    )


def _is_rotation_detected(
    dictionary: PatchDictionary, held_out: Array, permutations: Array
) -> bool:
    """Return whether held-out normal patches become anomalous when rotated or mirrored."""
    upright = held_out[:: len(held_out) // _ROTATION_TEST_COUNT + 1]
    poses = 1 + np.arange(len(upright)) % (len(POSE_MATRICES) - 1)
    upright_cost, rotated_cost = (
        np.mean(dictionary.compute_residuals(values, None) ** 2)
        for values in (upright, _permute_rows(upright, permutations, poses))
    )
    return bool(rotated_cost > _MAX_ROTATED_COST_RATIO * upright_cost)


def _fit_pose_axis(values: Array, permutations: Array) -> Array:
    """Return a direction whose product with a typical patch differs in all 8 poses.

    It combines the principal direction that changes sign under a left-right reflection with its
    rotation by 90°, at an angle of 22.5°, which is on no axis of symmetry.
    """
    odd = np.concatenate([values, values[:, permutations[1]]])
    odd = odd - odd[:, permutations[2]]
    axis = fit_pca(odd - odd[:, permutations[ROTATION_COUNT]], 1).axes[:, 0]
    return axis + np.float32(np.tan(np.pi / 8)) * axis[permutations[1]]


def _canonicalize_poses(values: Array, permutations: Array, pose_axis: Array) -> Array:
    posed_axes = np.empty(permutations.shape, np.float32)
    np.put_along_axis(posed_axes, permutations, pose_axis, axis=1)
    return _permute_rows(values, permutations, (values @ posed_axes.T).argmax(axis=1))


@kernel
def _permute_rows(values: Array, permutations: Array, poses: Array) -> Array:
    permuted = np.empty(values.shape, np.float32)
    for i in range(len(values)):
        permutation = permutations[poses[i]]
        for k in range(values.shape[1]):
            permuted[i, k] = values[i, permutation[k]]
    return permuted
