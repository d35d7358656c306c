"""Feature blocks: the column ranges of a feature vector that get a kernel weight each."""

from collections.abc import Iterable
from typing import Self


class FeatureBlock(tuple[str, int]):
    """A `(name, length)` pair with further attributes, in the manner of `os.stat_result`.

    Attributes
    ----------
    name : str
        Shown to users.
    length : int
        The number of columns.
    rotation_invariant : bool or None
        Whether the values are equal for all 90° rotations of an image; None if undeclared.
    pretrained : bool
        Whether the values come from a pretrained network.
    prior_weight : float
        A factor on the kernel weight that tuning starts from.
    component : int or None
        An id shared by the blocks of one channel or network, which prediction omits if none of
        them has weight. None for a block that costs almost nothing to compute.
    """

    name: str
    length: int
    rotation_invariant: bool | None
    pretrained: bool
    prior_weight: float
    component: int | None = None

    def __new__(
        cls,
        name: str,
        length: int,
        rotation_invariant: bool | None = None,
        pretrained: bool = False,
        prior_weight: float = 1.0,
    ) -> Self:
        block = super().__new__(cls, (name, length))
        block.name, block.length = name, length
        block.rotation_invariant, block.pretrained = rotation_invariant, pretrained
        block.prior_weight = prior_weight
        return block

    def __getnewargs__(self) -> tuple[str, int]:
        return self.name, self.length


def convert_to_feature_blocks(parts: Iterable[tuple[str, int]]) -> tuple[FeatureBlock, ...]:
    """Convert the `parts` of an estimator or a plug-in, which may be plain pairs.

    A plain pair's attributes are inferred from its name, so that `parts_` keeps its meaning after
    a round trip through JSON.
    """
    return tuple(part if isinstance(part, FeatureBlock) else _parse_pair(*part) for part in parts)


def _parse_pair(name: str, length: int) -> FeatureBlock:
    rotation_invariant = False if name.startswith("upright ") else None
    return FeatureBlock(name, length, rotation_invariant, name.startswith("pretrained "))
