"""The built-in methods that are not from the papers."""

from dataclasses import replace

from dsc.classifiers.adaptive import AutoTunedRidge
from dsc.features.descriptors.global_descriptors import CurvatureDescriptor
from dsc.features.networks import sources
from dsc.methods.features import Pretrained, Residuals, ResidualsAndPretrained, WholeImages
from dsc.methods.method import LazyClassifier, Method

RESIDUAL = Method(
    "The default: residuals of sparse codes, self-tuned", Residuals(), AutoTunedRidge()
)
PRETRAINED = Method(
    "A small pretrained network, with residuals of its layers, self-tuned",
    Pretrained(),
    AutoTunedRidge(),
    ("classifier.turns",),
)
RESIDUAL_AND_PRETRAINED = Method(
    "Both of these, weighed by the same tuning", ResidualsAndPretrained(), AutoTunedRidge()
)
DINOV2 = replace(
    PRETRAINED, summary="pretrained, with the network DINOv2", features=Pretrained(sources.DINOV2)
)
RESIDUAL_AND_DINOV2 = Method(
    "residual+pretrained, with the network DINOv2",
    ResidualsAndPretrained(pretrained=Pretrained(sources.DINOV2)),
    AutoTunedRidge(),
)
ALIGNED = Method(
    "For faces, palms and other aligned images: elastic matching of curvatures",
    WholeImages("curvatures"),
    LazyClassifier("AlignedClassifier", {"grid": CurvatureDescriptor.grid}),
    ("features.input", "classifier.grid"),
)
