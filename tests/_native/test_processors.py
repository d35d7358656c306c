"""A pickled codebook gives the same codes in another process, on any processor."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from dsc._native.jit import has_cpu_feature
from dsc.features.coding import products
from dsc.features.coding.codebook import Codebook
from dsc.features.coding.coder import Coder

ROOT = Path(__file__).parents[2]


@pytest.fixture
def cached_codebook_case():
    """A codebook with populated cached properties, descriptors, and their reconstructions."""
    atoms, descriptors = np.random.default_rng(0).random((2, 96, 32), np.float32) / 3
    codebook = Codebook(Coder(96), atoms)
    return codebook, descriptors, codebook.encode(descriptors).to_csr(96) @ atoms


def test_pickled_codebook_works_with_other_product_backend(cached_codebook_case, monkeypatch):
    codebook, descriptors, expected = cached_codebook_case
    pickled = pickle.dumps(codebook)
    monkeypatch.setattr(products, "USE_INT16_PRODUCTS", not products.USE_INT16_PRODUCTS)
    actual = pickle.loads(pickled).encode(descriptors).to_csr(96) @ codebook.atoms
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_packed_operand_cannot_be_pickled():
    with pytest.raises(TypeError, match="processor"):
        pickle.dumps(products.PackedOperand(np.eye(3, dtype=np.float32)))


@pytest.mark.skipif(not has_cpu_feature("avx512bw"), reason="needs AVX-512")
def test_pickled_codebook_works_without_avx512(cached_codebook_case):
    script = """
import pickle, sys, numpy
codebook, descriptors, expected = pickle.load(sys.stdin.buffer)
actual = codebook.encode(descriptors).to_csr(96) @ codebook.atoms
numpy.testing.assert_allclose(actual, expected, atol=1e-3)
"""
    haswell = os.environ | {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}
    subprocess.run(
        [sys.executable, "-c", script],
        input=pickle.dumps(cached_codebook_case),
        env=haswell,
        check=True,
    )


@pytest.mark.skipif(not has_cpu_feature("avx2"), reason="needs AVX2")
@pytest.mark.parametrize(("name", "features"), [("haswell", "+avx2,+fma"), ("nehalem", "+sse4.2")])
def test_byte_products_and_stagewise_coding_are_correct_on_older_processors(name, features):
    script = """
from tests.features.coding import test_stagewise
from tests.features.residual import test_axes
test_axes.test_projection_matches_product_with_rounded_axes(130, 128, 62)
test_stagewise.test_stagewise_codes_match_reference_loop(130)
"""
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=ROOT, check=True)
