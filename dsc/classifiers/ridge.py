"""Kernel ridge regression, with its leave-one-out predictions in closed form."""

import ctypes
from typing import NamedTuple

import numpy as np
from numba.extending import get_cython_function_address
from scipy.linalg import cho_solve

from dsc.classifiers.groups import list_members_by_size
from dsc.types import Array


class KernelRidgeFit(NamedTuple):
    """The solution of a kernel ridge regression."""

    dual: Array  # (sample, output): predictions are `kernel @ dual`
    leave_one_out: Array  # (sample, output) leave-one-out predictions
    inverse_factor: Array  # triangular R, with R'R = (K + diag(ridge))⁻¹


def fit_kernel_ridge(kernel: Array, targets: Array, ridge: float | Array) -> KernelRidgeFit:
    """Solve `(K + diag(ridge)) dual = targets` by Cholesky factorization, in `kernel`'s dtype.

    `kernel` is the (sample, sample) K, and is overwritten. `targets` has shape (sample, output).
    """
    kernel[np.diag_indices(len(kernel))] += ridge
    factor = np.asfortranarray(kernel.T)
    if _call_lapack("potrf", factor):
        raise np.linalg.LinAlgError("The kernel plus the ridge is not positive definite.")
    targets = targets.astype(kernel.dtype)
    dual = np.ascontiguousarray(cho_solve((factor, True), targets, check_finite=False))
    _call_lapack("trtri", factor, b"N")
    for column in range(1, len(factor)):
        factor[:column, column] = 0
    diagonal = np.einsum("ij,ij->j", factor, factor)[:, None]
    return KernelRidgeFit(dual, targets - dual / diagonal, factor)


def extract_diagonal_blocks(inverse_factor: Array, groups: Array) -> list[tuple[Array, Array]]:
    """Return the diagonal blocks of `inverse_factor.T @ inverse_factor` that `groups` select.

    Each item holds the groups of one size above 1: their (group, member) sample indices, and their
    (group, member, member) float64 blocks. A group's leave-one-group-out residuals are the inverse
    of its block times its rows of the dual.
    """
    blocks = []
    for members in list_members_by_size(groups):
        columns = inverse_factor.T[members].astype(np.float64)
        blocks.append((members, columns @ columns.mT))
    return blocks


def project_to_psd(matrix: Array) -> tuple[Array, Array]:
    """Project a symmetric matrix onto the positive semi-definite cone.

    Returns the (sample, sample) projection and its (sample, rank) eigenvectors.
    """
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    is_positive = (
        eigenvalues > len(eigenvalues) * np.finfo(matrix.dtype).eps * np.abs(eigenvalues).max()
    )
    factor = eigenvectors[:, is_positive] * np.sqrt(eigenvalues[is_positive])
    return factor @ factor.T, eigenvectors[:, is_positive]


def _call_lapack(routine: str, matrix: Array, *flags: bytes) -> int:
    """Run a LAPACK routine in place on the lower triangle of a square Fortran-order `matrix`.

    Returns LAPACK's status code. SciPy's wrappers of these routines hold the GIL, which would block
    all other threads.
    """
    name = {"float32": "s", "float64": "d"}[matrix.dtype.name] + routine
    address = get_cython_function_address("scipy.linalg.cython_lapack", name)
    size, status = ctypes.byref(ctypes.c_int(len(matrix))), ctypes.c_int()
    arguments = b"L", *flags, size, matrix.ctypes, size, ctypes.byref(status)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arguments))(address)(*arguments)
    return status.value
