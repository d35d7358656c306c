"""The registry of serializable classes, by saved name, and of plug-ins.

Classes are imported on demand. A type name in a model file can only refer to a registered class.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from pkgutil import resolve_name
from typing import Any, Protocol, runtime_checkable
lazy from importlib.metadata import entry_points

from dsc.errors import InputError

ENTRY_POINT_GROUP = "dsc.parts"

# The saved names, and the fields of these classes, are part of the model format. A class may be
# moved or renamed, but it keeps its saved name.
SERIALIZABLE_CLASSES = {
    "Sift": "dsc.features.descriptors.sift:Sift",
    "OpenCvSift": "dsc.features.descriptors.sift:OpenCvSift",
    "RootGradients": "dsc.features.descriptors.root_gradients:RootGradients",
    "Contours": "dsc.features.descriptors.contours:ContourDescriptor",
    "Colour": "dsc.features.descriptors.colour:ColourDescriptor",
    "Thinned": "dsc.features.descriptors.geometry:SubsampledDescriptor",
    "Brightness": "dsc.features.descriptors.brightness:BrightnessHistogram",
    "Band": "dsc.features.descriptors.bands:BandDescriptor",
    "BandLevels": "dsc.features.descriptors.bands:BandHistograms",
    "PixelScale": "dsc.imaging.normalization:IntensityNormalizer",
    "Format1Scale": "dsc.imaging.format1:Format1Normalizer",
    "Pixels": "dsc.features.descriptors.global_descriptors:PixelDescriptor",
    "Wavelet": "dsc.features.descriptors.global_descriptors:WaveletDescriptor",
    "GradientHistograms": "dsc.features.descriptors.global_descriptors:GradientHistograms",
    "Curvatures": "dsc.features.descriptors.global_descriptors:CurvatureDescriptor",
    "Network": "dsc.features.networks.network:Network",
    "NetworkLayer": "dsc.features.descriptors.pretrained:NetworkLayer",
    "NetworkEmbedding": "dsc.features.descriptors.pretrained:NetworkEmbedding",
    "NetworkChannel": "dsc.features.network_channel:NetworkChannel",
    "Dinov2": "dsc.features.descriptors.pretrained:Dinov2",
    "Codes": "dsc.features.coding.codes:Codes",
    "Coder": "dsc.features.coding.coder:Coder",
    "Codebook": "dsc.features.coding.codebook:Codebook",
    "Dictionary": "dsc.features.coding.base:PluginEncoder",
    "Pyramid": "dsc.features.coding.pyramid:SpatialPyramid",
    "PyramidChannel": "dsc.features.coding.pyramid:PyramidChannel",
    "ResidualChannel": "dsc.features.residual.channel:ResidualChannel",
    "TurnedChannel": "dsc.features.residual.rotation_invariant:RotationInvariantChannel",
    "AlignedClassifier": "dsc.classifiers.aligned.elastic:AlignedClassifier",
    "PcaClassifier": "dsc.papers.m_ksr.networks:PcaClassifier",
    "KernelCodeClassifier": "dsc.papers.m_ksr.classifiers:KernelCodeClassifier",
    "SparseResidualClassifier": "dsc.papers.m_ksr.classifiers:SparseResidualClassifier",
    "GRRClassifier": "dsc.papers.sipb.classifiers:GRRClassifier",
    "LRPPClassifier": "dsc.papers.sipb.classifiers:LRPPClassifier",
    "FeaturePlan": "dsc.model.extractor:FeatureSpec",
    "Learned": "dsc.model.extractor:FittedChannel",
    "Extractor": "dsc.model.extractor:FeatureExtractor",
    "LinearHead": "dsc.model.scorers:LinearScorer",
    "IntersectionHead": "dsc.model.scorers:IntersectionScorer",
    "EstimatorHead": "dsc.model.scorers:EstimatorScorer",
    "AnomalySpec": "dsc.model.anomaly:AnomalySpec",
    "AnomalyChannel": "dsc.anomaly.channels:AnomalyChannel",
    "PatchDictionary": "dsc.anomaly.dictionary:PatchDictionary",
    "ScoreFusion": "dsc.anomaly.fusion:ScoreFusion",
    "PixelScorer": "dsc.model.pixel_scorer:PixelScorer",
    "Perceptron": "dsc.classifiers.network:Network",
    "WindowPooling": "dsc.features.dense.windows:WindowPooling",
    "KnownPictures": "dsc.duplicates.hashes:PerceptualHashIndex",
    "Familiarity": "dsc.ood.detector:OodDetector",
    "Scale": "dsc.ood.detector:OodScoreScaler",
    "ClassGaussians": "dsc.ood.gaussians:ClassGaussians",
    "Landmarks": "dsc.ood.landmarks:Landmarks",
    "Quantifier": "dsc.classifiers.quantification:Quantifier",
    "ShiftTest": "dsc.ood.shift:ShiftTest",
    "Sketcher": "dsc.ood.landmarks:CountSketch",
}
_SAVED_NAMES = {location: name for name, location in SERIALIZABLE_CLASSES.items()}
_plugins: dict[str, Any] = {}


@runtime_checkable
class Estimator(Protocol):
    """An object with scikit-learn's parameter interface."""

    def get_params(self, deep: bool = True) -> dict[str, Any]: ...

    def set_params(self, **params: Any) -> Any: ...


class LazyObjects[T](Mapping[str, T]):
    """A mapping whose values are imported on access, from `locations` such as "module:name"."""

    def __init__(self, locations: Mapping[str, str]) -> None:
        self._locations = locations

    def __getitem__(self, name: str) -> T:
        return resolve_name(self._locations[name])

    def __iter__(self) -> Iterator[str]:
        return iter(self._locations)

    def __len__(self) -> int:
        return len(self._locations)


def resolve_saved_class(name: str) -> Any:
    """Import and return the built-in class with the saved name `name`."""
    return resolve_name(SERIALIZABLE_CLASSES[name])


def get_saved_name(cls: type) -> str | None:
    """Return the saved name of `cls`, or None if it is not a built-in serializable class."""
    return _SAVED_NAMES.get(f"{cls.__module__}:{cls.__qualname__}")


def get_class_version(cls: type) -> int | str | None:
    """Return `cls.version`, or else the version of its package, such as scikit-learn."""
    package = sys.modules.get(cls.__module__.partition(".")[0])
    # Among built-in classes without a version, only the scikit-learn wrappers produce output.
    uses_package_version = not cls.__module__.startswith("dsc.") or issubclass(cls, Estimator)
    return getattr(
        cls, "version", getattr(package, "__version__", None) if uses_package_version else None
    )


def add_plugin(name: str, plugin: Any) -> None:
    """Register `plugin` as `name`. A class is instantiated with its default settings."""
    _plugins[name] = plugin() if isinstance(plugin, type) else plugin


def find_plugin(name: str) -> Any:
    """Return the plug-in `name`, loading its entry point if necessary, or None."""
    if name not in _plugins and (entry := _find_entry_points().get(name)):
        try:
            loaded = entry.load()
            if name not in _plugins:  # unless its module has registered it
                add_plugin(name, loaded)
        except Exception as error:
            raise InputError(f"The part {name!r} ({entry.value}) fails to load: {error}") from error
    return _plugins.get(name)


def list_plugin_names() -> list[str]:
    """Return the names of all registered and installed plug-ins, without loading them."""
    return sorted({*_plugins, *_find_entry_points()})


def get_plugin_classes(name: str) -> dict[str, type]:
    """Return the component classes of the plug-in `name` by class name, except built-in ones."""
    classes = map(type, iterate_components(find_plugin(name)))
    return {cls.__name__: cls for cls in classes if not get_saved_name(cls)}


def get_constructor_parameters(value: Any) -> Mapping[str, Any] | None:
    """Return the arguments that reconstruct a dataclass, estimator or registered named tuple.

    Return None for any other value.
    """
    if isinstance(value, type):
        return None
    if isinstance(value, Estimator):
        return value.get_params(deep=False)
    if is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    # Other named tuples are serialized and fingerprinted as plain tuples.
    return value._asdict() if get_saved_name(type(value)) else None


def iterate_components(value: Any) -> Iterator[Any]:
    """Yield the components and estimators in `value`, including itself, in post-order."""
    if (parameters := get_constructor_parameters(value)) is not None:
        yield from iterate_components(list(parameters.values()))
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from iterate_components(item)


def _find_entry_points() -> dict[str, Any]:
    return {entry.name.lower(): entry for entry in entry_points(group=ENTRY_POINT_GROUP)}
