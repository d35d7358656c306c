"""Image classifiers and label repair on CPUs. Each public name is imported on first use."""

lazy from dsc.api.anomaly_detector import AnomalyDetector
lazy from dsc.api.clean import clean
lazy from dsc.api.estimator import ImageClassifier, load
lazy from dsc.api.evaluate import evaluate
lazy from dsc.api.select import select_images
lazy from dsc.api.transformers import (
    DenseSIFT,
    PyramidPooling,
    ResidualFeatures,
    SparseCoder,
    WholeImage,
)
lazy from dsc.cache.xarray_view import open_store
lazy from dsc.classifiers.aligned.elastic import AlignedClassifier
lazy from dsc.classifiers.estimators import AdaptiveRidgeClassifier, GramSVC, JointSpacesClassifier
lazy from dsc.datasets.manifest import Manifest
lazy from dsc.datasets.readers import register_reader
lazy from dsc.errors import InputError
lazy from dsc.features.coding.base import BaseCoder
lazy from dsc.features.descriptors.global_descriptors import ImageDescriptor
lazy from dsc.features.descriptors.patches import PatchDescriptor, Patches
lazy from dsc.imaging.arrays import wrap_array
lazy from dsc.label_noise.estimator import LabelRepair
lazy from dsc.methods.catalog import register
lazy from dsc.methods.method import Method
lazy from dsc.papers.m_ksr.classifiers import KernelCodeClassifier, SparseResidualClassifier
lazy from dsc.papers.m_ksr.networks import PcaClassifier
lazy from dsc.papers.sipb.classifiers import GRRClassifier, LRPPClassifier

__version__ = "0.2.0"

__all__ = [
    "AdaptiveRidgeClassifier",
    "AlignedClassifier",
    "AnomalyDetector",
    "BaseCoder",
    "DenseSIFT",
    "GRRClassifier",
    "GramSVC",
    "ImageClassifier",
    "ImageDescriptor",
    "InputError",
    "JointSpacesClassifier",
    "KernelCodeClassifier",
    "LRPPClassifier",
    "LabelRepair",
    "Manifest",
    "Method",
    "PatchDescriptor",
    "Patches",
    "PcaClassifier",
    "PyramidPooling",
    "ResidualFeatures",
    "SparseCoder",
    "SparseResidualClassifier",
    "WholeImage",
    "clean",
    "evaluate",
    "load",
    "open_store",
    "register",
    "register_reader",
    "select_images",
    "wrap_array",
]
