"""Benchmarks of the SVM and label repair estimators on precomputed features."""

import warnings
from functools import partial

import numpy as np
from sklearn.metrics import balanced_accuracy_score
from sklearn.svm import LinearSVC

from benchmarks.repair import generate_samples, repair_with_trust, run_cleanlab_untuned
from benchmarks.speed.harness import create_coder, format_speedup, time_interleaved
from dsc import GramSVC
from dsc.features.coding.pyramid import PyramidChannel
from dsc.imaging.decoding import decode_image
from dsc.model.extractor import FeatureExtractor, FeatureSpec, FittedChannel

# LIBLINEAR's own default for the dual, and a thousand times looser than scikit-learn's.
_create_liblinear_svm = partial(LinearSVC, C=5, dual=True, tol=0.1)


def _extract_features(inputs, method, paths):
    codebook = inputs.get_codebook(create_coder(method))
    spec = FeatureSpec(channels=(PyramidChannel(coder=codebook.coder),))
    extractor = FeatureExtractor(spec, (FittedChannel(codebook, {}, None),))
    return np.array([extractor(decode_image(path.read_bytes(), 300)) for path in paths], np.float32)


def _compare_estimator(label, X, run_dsc, run_peer, score):
    """Time dsc and the peer, and return a table row."""
    (dsc_seconds, dsc_result), (peer_seconds, peer_result) = time_interleaved(
        run_dsc, run_peer, budget_seconds=3
    )
    return {
        "Work": label,
        "Rows": len(X),
        "dsc": dsc_seconds,
        "Peer": peer_seconds,
        "Speed-up": format_speedup(peer_seconds, dsc_seconds),
        "Accuracy: dsc, peer": f"{100 * score(dsc_result):.1f}, {100 * score(peer_result):.1f}",
    }


def measure_estimators(inputs):
    """Seconds to fit on one thread, against `LinearSVC` and cleanlab's fastest mode."""
    warnings.simplefilter("ignore")
    scenes = inputs.sample_paths("scene15", inputs.select_size(2250, 90))
    two_class_paths = [path for path in scenes if path.parent.name in ("Coast", "Highway")]
    for method, paths in (("scspm", two_class_paths), ("llc", two_class_paths), ("llc", scenes)):
        features, is_test = _extract_features(inputs, method, paths), np.arange(len(paths)) % 3 == 0
        classes, labels = np.unique([path.parent.name for path in paths], return_inverse=True)
        X, y = features[~is_test], labels[~is_test]
        yield _compare_estimator(
            f"SVM, {len(classes)} classes, `{method}`",
            X,
            lambda: GramSVC().fit(X, y),
            lambda: _create_liblinear_svm().fit(X, y),
            lambda svm: balanced_accuracy_score(labels[is_test], svm.predict(features[is_test])),
        )
    for sample_count, classes in ((300, 2), (300, 10), (inputs.select_size(5000, 400), 10)):
        X, true_labels, noisy_labels = generate_samples(sample_count, classes)
        yield _compare_estimator(
            f"Repair, {classes} classes",
            X,
            lambda: repair_with_trust(X, noisy_labels, 0),
            lambda: run_cleanlab_untuned(X, noisy_labels, 0),
            lambda labels: np.mean(labels == true_labels),
        )
