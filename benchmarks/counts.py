"""Measure the count estimates beside QuaPy's, and the shift test, on four real data sets.

    python -m benchmarks.counts DATA WORK

DATA holds malaria, eurosat, kth-tips2 and pacs. The predictions are cached in WORK. QuaPy must be
importable: it receives the same held-out and test probabilities.
"""

import io
import pickle
import sys
import warnings
from collections import Counter, defaultdict
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from sklearn.base import BaseEstimator

import dsc
from benchmarks.markdown_tables import format_table
from dsc.api.options import RunOptions
from dsc.api.session import open_job
from dsc.pipeline.class_predictor import ClassPredictor
from dsc.pipeline.prediction import collect_results

# The training distribution, the images per class for training and testing, and the real shifts.
DATASETS = {
    "malaria": (["*/*"], 100, 700, [f"*/C{slide}P*" for slide in range(100, 180, 10)]),
    "eurosat": (["*/*"], 50, 200, []),
    "kth-tips2": (["*/sample_[ab]/*"], 20, 190, ["*/sample_c/*", "*/sample_d/*"]),
    "pacs": (["photo/*/*", "art_painting/*/*"], 50, 200, ["cartoon/*/*", "sketch/*/*"]),
}
SAMPLE_COUNT, SAMPLE_SIZE = 125, 300  # for each data set
BATCH_COUNT, BATCH_SIZE, SHIFTED_IMAGE_COUNT = 100, 100, 150
HARMFUL_LOSS = 0.1


def compress_jpeg(pixels, quality):
    Image.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=quality)
    return np.asarray(Image.open(file))


SIMULATED_SHIFTS = {
    "JPEG 90": lambda pixels: compress_jpeg(pixels, 90),
    "JPEG 75": lambda pixels: compress_jpeg(pixels, 75),
    "blur": lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 2),
    "noise": lambda pixels: pixels + np.random.default_rng(pixels.sum()).normal(0, 8, pixels.shape),
    "pale": lambda pixels: np.where(pixels.any(axis=2, keepdims=True), 89 + 0.65 * pixels, 0),
    "colour cast": lambda pixels: pixels * [1.15, 1, 0.8],
    "zoom": lambda pixels: cv2.warpAffine(
        pixels,
        cv2.getRotationMatrix2D(np.divide(pixels.shape[1::-1], 2), 0, 1.6),
        pixels.shape[1::-1],
    ),
}


class Passthrough(BaseEstimator):
    """A fitted classifier whose input is its probabilities."""

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        return self

    def predict_proba(self, X):
        return X

    def predict(self, X):
        return X.argmax(axis=1)


def list_images(directory, patterns):
    """Return (path, class name) pairs. The class is the directory at the first `*` of a pattern."""
    return [
        (str(path), path.relative_to(directory).parts[pattern.split("/").index("*")])
        for pattern in patterns
        for path in sorted(directory.glob(pattern))
        if path.suffix in (".png", ".jpg")
    ]


def predict_dataset(directory, store):
    """Train a model. Return it, and the predictions and labels of each condition's test images."""
    patterns, train_count, test_count, shift_patterns = DATASETS[directory.name]
    rng, images_by_class = np.random.default_rng(0), defaultdict(list)
    for path, label in rng.permutation(list_images(directory, patterns)).tolist():
        images_by_class[label].append((path, label))
    train = [image for images in images_by_class.values() for image in images[:train_count]]
    test = [
        image for images in images_by_class.values() for image in images[train_count:][:test_count]
    ]
    model = dsc.ImageClassifier(store=store).fit(*zip(*train, strict=True), group="none").model_

    def predict_images(images):
        sources, names = zip(*images, strict=True)
        with open_job(RunOptions(store=store)) as job:
            predictions = collect_results(job, ClassPredictor(model, with_scores=True), sources)
        return predictions, np.searchsorted(model.classes, names)

    conditions = {"none": predict_images(test)}
    originals = rng.permutation(test)[:SHIFTED_IMAGE_COUNT].tolist()
    originals = [(np.array(Image.open(path).convert("RGB")), label) for path, label in originals]
    conditions["originals"] = predict_images(originals)
    for name, transform in SIMULATED_SHIFTS.items():
        shifted = [(transform(pixels).clip(0, 255).astype("u1"), y) for pixels, y in originals]
        conditions[name] = predict_images(shifted)
    for pattern in shift_patterns:
        images = sorted(set(list_images(directory, [pattern])) - set(train))
        if len(images) >= BATCH_SIZE:
            conditions[pattern] = predict_images(rng.permutation(images)[:200].tolist())
    return model, conditions


def draw_rows(rng, labels, counts):
    """Draw `counts` images of the classes without replacement, or as many as a class has."""
    rows = [rng.permutation(np.flatnonzero(labels == label)) for label in range(len(counts))]
    return np.concatenate([rows[label][:count] for label, count in enumerate(counts)])


def fit_peers(probabilities, labels):
    from quapy.method import aggregative

    options = {"fit_classifier": False, "val_split": (probabilities, labels)}
    classifier = Passthrough().fit(probabilities, labels)
    names = ["ACC", "PACC", "EMQ", "DMy", *(["HDy", "DyS"] if probabilities.shape[1] == 2 else [])]
    peers = {name: getattr(aggregative, name)(classifier, **options) for name in names}
    peers["EMQ-BCTS"] = aggregative.EMQ.EMQ_BCTS(classifier, **options)
    for bandwidth in (0.05, 0.1, 0.2):
        peers[f"KDEy {bandwidth}"] = aggregative.KDEyML(classifier, bandwidth=bandwidth, **options)
    return {name: peer.fit(probabilities, labels) for name, peer in peers.items()}


def measure_counts(model, predictions, labels):
    """Return the coverage and each method's mean absolute error, for a class at 0% to 50%."""
    rng, quantifier, class_count = np.random.default_rng(0), model.quantifier, len(model.classes)
    peers = fit_peers(model.compute_probabilities(quantifier.scores), quantifier.labels)
    errors, is_covered, widths = defaultdict(list), [], []
    for index, count in enumerate(np.linspace(0, SAMPLE_SIZE / 2, SAMPLE_COUNT).astype(int)):
        label = index % class_count
        others = rng.multinomial(SAMPLE_SIZE - count, rng.dirichlet(np.ones(class_count - 1)))
        scores = predictions.scores[draw_rows(rng, labels, np.insert(others, label, count))]
        estimate = quantifier.estimate_counts([scores].copy, len(scores))
        is_covered.append(estimate.lows[label] <= count <= estimate.highs[label])
        widths.append(estimate.highs[label] - estimate.lows[label])
        errors["dsc"].append(estimate.counts[label] - count)
        errors["labels"].append(np.sum(scores.argmax(axis=1) == label) - count)
        for name, peer in peers.items():
            proportions = peer.predict(model.compute_probabilities(scores))
            errors[name].append(len(scores) * proportions[label] - count)
    row = {"accuracy %": 100 * compute_accuracy(predictions, labels)}
    row |= {"coverage %": 100 * np.mean(is_covered), "interval width": np.mean(widths)}
    return row | {name: np.abs(values).mean() for name, values in errors.items()}


def compute_accuracy(predictions, labels):
    return np.mean(predictions.class_indices[:, 0] == labels)


def measure_shift_rate(model, predictions, batches):
    verdicts = [
        model.shift_test.detect_shift(
            predictions.shift_residuals[rows].sum(axis=0, dtype=float),
            Counter(predictions.class_indices[rows, 0].tolist()),
        )
        for rows in batches
    ]
    return 100 * np.mean(verdicts)


def measure_shifts(model, conditions):
    """Yield a row for each condition. A third of the unshifted batches have a single class."""
    rng, class_count = np.random.default_rng(0), len(model.classes)
    predictions, labels = conditions["none"]
    mixes = [*rng.dirichlet(np.ones(class_count), 2 * BATCH_COUNT)]
    mixes += [np.eye(class_count)[index % class_count] for index in range(BATCH_COUNT)]
    batches = [draw_rows(rng, labels, rng.multinomial(BATCH_SIZE, mix)) for mix in mixes]
    yield {"shift": "none", "shifted %": measure_shift_rate(model, predictions, batches)}
    yield {"shift": "none, all", "shifted %": measure_shift_rate(model, predictions, [slice(None)])}
    for name, (predictions, labels) in list(conditions.items())[2:]:
        baseline = conditions["originals" if name in SIMULATED_SHIFTS else "none"]
        batches = [rng.permutation(len(labels))[:BATCH_SIZE] for _ in range(BATCH_COUNT)]
        yield {
            "shift": name,
            "shifted %": measure_shift_rate(model, predictions, batches),
            "loss": 100 * (compute_accuracy(*baseline) - compute_accuracy(predictions, labels)),
            "unfamiliar %": 100 * predictions.is_unfamiliar.mean(),
        }


def main(data_directory, work_directory):
    warnings.simplefilter("ignore")
    count_rows, shift_rows = [], []
    for name in DATASETS:
        if not (cache := Path(work_directory, f"{name}.pickle")).exists():
            result = predict_dataset(Path(data_directory, name), Path(work_directory, "store"))
            cache.write_bytes(pickle.dumps(result))
        model, conditions = pickle.loads(cache.read_bytes())
        count_rows.append({"set": name} | measure_counts(model, *conditions["none"]))
        shift_rows += [{"set": name} | row for row in measure_shifts(model, conditions)]
    print(format_table(count_rows), format_table(shift_rows), sep="\n\n")
    rates = [row["shifted %"] for row in shift_rows if row.get("loss", 0) > 100 * HARMFUL_LOSS]
    print(f"\nUnder the {len(rates)} harmful shifts, {np.mean(rates):.1f}% of batches are shifted.")


if __name__ == "__main__":
    main(*sys.argv[1:])
