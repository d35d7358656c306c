"""Validation of a model that has just been read.

Checksums detect corruption; these checks detect inconsistent content with valid checksums. Compiled
kernels do not check their indices, and a large setting could allocate any amount of memory, so both
are validated before the model scores a test image.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from dsc.errors import InputError
from dsc.features.coding.codebook import Codebook
from dsc.features.descriptors.pretrained import NetworkLayer
from dsc.features.networks.network import Network
from dsc.features.networks.sources import DIGEST_PREFIX, NO_NETWORK
from dsc.model.extractor import FeatureExtractor
from dsc.model.pixel_scorer import PixelScorer
from dsc.model.scorers import Scorer
from dsc.ood.detector import OodDetector
from dsc.ood.image_statistics import IMAGE_STATISTIC_COUNT
from dsc.ood.landmarks import MAX_LANDMARK_COUNT
from dsc.registry import find_plugin, iterate_components
from dsc.settings import validate_component
from dsc.thread_limits import limit_to_one_thread
from dsc.types import Array


def check_model(extractor: FeatureExtractor, scorer: Scorer, class_count: int) -> None:
    """Validate a model by scoring a random image. An invalid one may raise any exception."""
    spec = extractor.spec
    validate_component((spec, scorer))
    for channel, fitted in zip(spec.channels, extractor.fitted_channels, strict=True):
        _check_equal(f"the {channel.name} codebook's coder", fitted.codebook.coder, channel.coder)
        if isinstance(fitted.codebook, Codebook):
            _check_codebook(fitted.codebook)
    if isinstance(scorer, PixelScorer):
        scorer.check_shapes(extractor, class_count)
        return
    # A network is loaded only where it is needed, so the trial leaves it out.
    trial_spec = replace(
        spec,
        channels=tuple(map(_bypass_network, spec.channels)),
        global_descriptors=tuple(
            descriptor for descriptor in spec.global_descriptors if not descriptor.memory
        ),
    )
    image = np.random.default_rng(0).integers(256, size=(32, 32, spec.plane_count), dtype=np.uint8)
    with limit_to_one_thread(), np.errstate(all="ignore"):
        features = replace(extractor, spec=trial_spec)(image).astype(np.float32)
        scores = scorer.compute_scores(np.pad(features, (0, spec.length - trial_spec.length))[None])
    _check_equal("the feature count", len(features), trial_spec.length)
    _check_equal("the shape of one image's scores", scores.shape, (1, class_count))
    _check_finite("scores", scores)


def _bypass_network(channel: Any) -> Any:
    """Return `channel`, with constant activations in place of any network's."""
    if not isinstance(layer := channel.descriptor, NetworkLayer):
        return channel
    activations = np.ones((4, layer.network.layer_shapes[layer.index][1]), np.float32)
    return replace(channel, descriptor=lambda image: layer.create_patches(activations))


def sanitize_settings(method: str, settings: dict[str, Any], features: object) -> dict[str, Any]:
    """Replace the saved setting `model` with the source that this machine has for the network.

    `train --dictionary` and refitting reuse `settings`, and would open what the file names.
    `features` is the saved component that contains the network.
    """
    names = [
        name
        for name, value in settings.items()
        if name.strip().lower().rpartition(".")[2] == "model" and value != NO_NETWORK
    ]
    if not names or _has_custom_model_setting(method):
        return settings
    for component in iterate_components(features):
        if isinstance(network := getattr(component, "network", None), Network):
            return settings | dict.fromkeys(names, network.source or DIGEST_PREFIX + network.digest)
    raise ValueError("its setting 'model' names a network that its features do not use")


def _has_custom_model_setting(method: str) -> bool:
    """Return whether `method` is a plug-in that gives the setting `model` its own meaning."""
    return any(
        hasattr(component, "model") and not type(component).__module__.startswith("dsc.")
        for component in iterate_components(find_plugin(method))
    )


def check_ood_detector(
    detector: OodDetector, extractor: FeatureExtractor, class_count: int
) -> None:
    """Validate the out-of-distribution detector. An invalid one may raise any exception."""
    spec, labels = extractor.spec, detector.landmarks.labels
    block_lengths = tuple(length for _, length in spec.parts)
    _check_equal("the sketcher's tuple of lengths", detector.sketcher.lengths, block_lengths)
    _check_equal("the landmark sketch count", len(detector.landmarks.sketches), len(labels))
    if len(labels) > MAX_LANDMARK_COUNT:
        raise ValueError(
            f"the landmark count is {len(labels)}, expected at most {MAX_LANDMARK_COUNT}"
        )
    if labels.dtype.kind != "i":
        raise ValueError(f"the landmark labels have dtype {labels.dtype}, expected signed integers")
    _check_indices("landmark label", labels, class_count)
    for name, array in {
        "gaussians.means": detector.gaussians.means,
        "gaussians.whiteners": detector.gaussians.whiteners,
        "scale.class_means": detector.scale.class_means,
        "scale.class_stds": detector.scale.class_stds,
    }.items():
        _check_equal(f"the class count of ood_detector.{name}", len(array), class_count)
    features, image_statistics = (
        np.ones((1, spec.length), np.float32),
        np.zeros((1, IMAGE_STATISTIC_COUNT)),
    )
    with limit_to_one_thread(), np.errstate(all="ignore"):
        probabilities, _ = detector.detect_and_calibrate(
            features, image_statistics, np.full((1, class_count), 1 / class_count)
        )
    _check_finite("adjusted probabilities", probabilities)


def check_scorer_round_trip(scorer: Scorer, restored: Scorer, feature_count: int) -> None:
    """Raise `InputError` unless the deserialized `restored` reproduces the scores of `scorer`."""
    features = np.random.default_rng(0).random((2, feature_count), np.float32) / feature_count**0.5
    message = "The classifier cannot be saved: its scores depend on more than arrays and JSON"
    try:
        scores_match = np.allclose(
            restored.compute_scores(features), scorer.compute_scores(features), atol=1e-4
        )
    except Exception as error:
        raise InputError(f"{message} ({error}).") from error
    if not scores_match:
        raise InputError(f"{message}.")


def _check_codebook(codebook: Codebook) -> None:
    atom_count, dimension_count = codebook.atoms.shape
    _check_equal("the atom count", atom_count, codebook.coder.atoms)
    if not (magnitude := np.abs(codebook.atoms).max()) < 2:
        raise ValueError(f"an atom has a value of magnitude {magnitude}, expected less than 2")
    if (codes := codebook.anchor_codes) is None:
        return
    anchor_shape = len(codes.offsets) - 1, dimension_count
    _check_equal("the shape of the anchors", np.asarray(codebook.anchors).shape, anchor_shape)
    if not (min_step := np.diff(codes.offsets, prepend=0).min()) >= 0:
        raise ValueError(f"the anchor code offsets have a step of {min_step}, expected at least 0")
    _check_equal("the anchor codes' index count", len(codes.indices), codes.offsets[-1])
    _check_equal("the anchor codes' value count", len(codes.values), codes.offsets[-1])
    _check_indices("anchor code index", codes.indices, atom_count)


def _check_equal(name: str, actual: object, expected: object) -> None:
    if actual != expected:
        raise ValueError(f"{name} is {actual}, expected {expected}")


def _check_indices(name: str, indices: Array, count: int) -> None:
    if len(invalid := indices[~((indices >= 0) & (indices < count))]):
        raise ValueError(f"{name} {invalid[0]} is out of range, expected 0 to {count - 1}")


def _check_finite(name: str, array: Array) -> None:
    if len(invalid := array[~np.isfinite(array)]):
        raise ValueError(f"the {name} of a test image include {invalid[0]}, expected finite values")
