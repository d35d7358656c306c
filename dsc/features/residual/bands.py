"""The channel that the default method adds for each band of a multispectral image."""

from dsc.features.coding.coder import Coder
from dsc.features.descriptors.sift import Sift
from dsc.features.residual.moments import PoolingLevel
from dsc.features.residual.rotation_invariant import RotationInvariantChannel


def build_band_channel(atom_count: int = 256) -> RotationInvariantChannel:
    """Return a small SIFT channel whose codes feed both rotation-invariant and upright blocks."""
    return RotationInvariantChannel(
        "texture",
        Sift((2,), step=4, blur_fraction=0.0, root=True, min_image_size=96),
        Coder(max(atom_count // 8, 1), lam=0.5, nonnegative_codes=True, steps=4),
        (PoolingLevel(1), PoolingLevel(2)),
        component_count=30,
        position_weight=0.3,
        templates=8_000,
        rounds=2,
        quantize_axes=True,
        upright_levels=(PoolingLevel(1),),
    )
