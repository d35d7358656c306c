"""The channels of the default method."""

from functools import partial

from dsc.features.coding.coder import Coder
from dsc.features.descriptors.colour import ColourDescriptor
from dsc.features.descriptors.contours import ContourDescriptor
from dsc.features.descriptors.geometry import SubsampledDescriptor
from dsc.features.descriptors.sift import Sift
from dsc.features.residual.channel import ResidualChannel
from dsc.features.residual.moments import PoolingLevel
from dsc.features.residual.rotation_invariant import RotationInvariantChannel


def build_default_channels(atom_count: int = 256) -> tuple[ResidualChannel, ...]:
    """Return contour channels for objects, fine SIFT for scenes and textures, and colour.

    Contours and SIFT each have an upright and a rotation-invariant channel, since atoms shared
    between rotations reduce the accuracy on objects, scenes and faces. Each dictionary gets a
    fraction of `atom_count`.
    """

    def create_coder(atom_divisor: int, steps: int = 8) -> Coder:
        return Coder(
            max(atom_count // atom_divisor, 1), lam=0.5, nonnegative_codes=True, steps=steps
        )

    upright_channel = partial(ResidualChannel, quantize_axes=True)
    invariant_channel = partial(
        RotationInvariantChannel, quantize_axes=True, templates=20_000, rounds=2
    )
    contours = ContourDescriptor(
        (4, 6), steps=(8, 4, 2), contrast=10.0, blur_sigma=0.7, min_image_size=160
    )
    gradients = Sift((2,), step=4, blur_fraction=0.0, root=True, min_image_size=128)
    colours = ColourDescriptor(
        (2, 4), step=6, std_weight=3.0, min_image_size=144, lab_first=True, colour_space="ycrcb"
    )
    return (
        upright_channel(
            "upright shape",
            contours,
            create_coder(2, steps=4),
            (PoolingLevel(1, 3, 3, chiral=True), PoolingLevel(2, 2, 2)),
            whitening=0.35,
            position_weight=0.7,
            rounds=4,
        ),
        invariant_channel(
            "shape",
            SubsampledDescriptor(contours, 2),
            create_coder(8),
            (PoolingLevel(1, 3, 3), PoolingLevel(2)),
            whitening=0.35,
            position_weight=0.7,
        ),
        upright_channel(
            "upright texture",
            gradients,
            create_coder(2),
            (PoolingLevel(1, 3, 1), PoolingLevel(2)),
            component_count=62,
            position_weight=0.3,
        ),
        invariant_channel(
            "texture",
            gradients,
            create_coder(4, steps=4),
            (PoolingLevel(1), PoolingLevel(2)),
            component_count=62,
            position_weight=0.3,
        ),
        invariant_channel(
            "colour",
            colours,
            create_coder(8),
            (PoolingLevel(1, 2, 2), PoolingLevel(2)),
            whitening=0.6,
            position_weight=0.4,
            needs_colour=True,
            upright_levels=(PoolingLevel(1, 2, 2),),
        ),
    )
