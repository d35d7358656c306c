"""The repair `trust` beside cleanlab, on the same features and the same noisy labels.

    python benchmarks/repair.py IMAGES --per-class 25          grey 32 × 32 pixels
    python benchmarks/repair.py IMAGES --default-features      those of the default method
    python benchmarks/repair.py --features F.npy --labels L.npy
    python benchmarks/repair.py --no-harm IMAGES IMAGES...     100 clean sets of weak features
    python benchmarks/repair.py --scale                        up to 30,000 × 3,000, trust alone

cleanlab's preprocessing and classifier are chosen by cross-validation on the noisy labels. Each of
its figures is the best over its ways to flag and relabel, picked with the true labels: a favour
that `trust` does not get. The exit status is 1 if a target is missed.

`benchmarks.results` runs `measure_human_labels` on CIFAR-10N. Its CSV has a `path`, whose directory
is the true class, and people's labels in the columns `first` and `majority`. cleanlab then gets the
probabilities of the held-out ridge that `trust` uses, the strongest classifier for those features.
"""

import argparse
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from pandas import read_csv
from PIL import Image

import dsc
from dsc.features.coding.pca import fit_pca, normalize_rows
from dsc.label_noise.estimator import LabelRepair
from dsc.label_noise.synthetic_noise import add_noise
from dsc.pipeline.stages.repair import FullFeatureRidge, embed_features, tune_part_weights

FILTERS = (
    "prune_by_noise_rate",
    "prune_by_class",
    "both",
    "confident_learning",
    "predicted_neq_given",
    "low_normalized_margin",
    "low_self_confidence",
)
FEATURES, CLASSES = 3000, 257


def measure_call(function, *arguments):
    start = time.perf_counter()
    return function(*arguments), time.perf_counter() - start


def repair_with_trust(X, given_labels, seed):
    return LabelRepair(seed=seed).fit(X, given_labels).labels_


def list_preprocessors(X):
    """Each gives unit-length rows, so that one grid of penalties suits them all."""
    pca = fit_pca(X)
    components = (X - pca.mean) @ pca.axes
    kept = np.searchsorted(np.cumsum(pca.deviations**2), 0.98 * np.sum(pca.deviations**2)) + 1
    yield "centred", normalize_rows(components)
    yield "half whitened", normalize_rows(components / np.sqrt(pca.deviations))
    for count in sorted({min(kept, 64), min(kept, 256)}):
        yield f"{count} whitened", normalize_rows((components / pca.deviations)[:, :count])


def list_classifiers():
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import KNeighborsClassifier

    yield from (LogisticRegression(alpha=1 / C, max_iter=300) for C in (0.3, 3, 30, 300))
    yield from (KNeighborsClassifier(k, weights="distance") for k in (5, 15))


def predict_held_out(model, X, given_labels, seed):
    from sklearn.model_selection import StratifiedKFold, cross_val_predict

    folds = StratifiedKFold(5, shuffle=True, random_state=seed)
    return cross_val_predict(model, X, given_labels, cv=folds, method="predict_proba")


def tune_classifier(X, given_labels, seed):
    """The most accurate candidate on the noisy labels, and the one with the least log loss."""
    trials = [
        (f"{name}, {model}", rows, model, predict_held_out(model, rows, given_labels, seed))
        for (name, rows), model in product(list_preprocessors(X), list_classifiers())
    ]
    samples = np.arange(len(given_labels))
    return (
        max(trials, key=lambda trial: np.mean(trial[3].argmax(axis=1) == given_labels)),
        max(trials, key=lambda trial: np.log(trial[3][samples, given_labels] + 1e-6).mean()),
    )


def run_cleanlab_variants(X, given_labels, seed):
    """(name, flags, labels): flagged samples take the held-out class, or a refitted model's."""
    from cleanlab.filter import find_label_issues

    variants = []
    for (name, rows, model, probabilities), rule in product(
        tune_classifier(X, given_labels, seed), FILTERS
    ):
        flags = find_label_issues(given_labels, probabilities, filter_by=rule, n_jobs=1)
        refitted = model.fit(rows[~flags], given_labels[~flags]).predict(rows)
        for way, classes in (("held out", probabilities.argmax(axis=1)), ("refitted", refitted)):
            variants.append(
                (f"{name}, {rule}, {way}", flags, np.where(flags, classes, given_labels))
            )
    return variants


def run_cleanlab_untuned(X, given_labels, seed):
    """Its quickest use: one cross-validation of one classifier, with no search and no refit."""
    from cleanlab.filter import find_label_issues
    from sklearn.linear_model import LogisticRegression

    probabilities = predict_held_out(LogisticRegression(max_iter=300), X, given_labels, seed)
    flags = find_label_issues(given_labels, probabilities, n_jobs=1)
    return np.where(flags, probabilities.argmax(axis=1), given_labels)


def compute_f1(flags, wrong):
    return 2 * np.sum(flags & wrong) / max(flags.sum() + wrong.sum(), 1)


def compare_repairs(X, labels, options):
    _, labels = np.unique(labels, return_inverse=True)
    results = []
    for seed in range(options.seed, options.seed + options.repeats):
        rng = np.random.default_rng([seed, 1])
        members = [rng.permutation(np.flatnonzero(labels == c)) for c in range(labels.max() + 1)]
        chosen = np.concatenate([some[: options.per_class] for some in members])
        true_labels = labels[chosen]
        given_labels = add_noise(true_labels, len(members), options.noise, options.kind, seed)
        wrong = given_labels != true_labels
        ours, our_time = measure_call(repair_with_trust, X[chosen], given_labels, seed)
        variants, their_time = measure_call(run_cleanlab_variants, X[chosen], given_labels, seed)
        name, _, theirs = min(variants, key=lambda variant: np.sum(variant[2] != true_labels))
        their_f1 = max(
            max(compute_f1(flags, wrong), compute_f1(new != given_labels, wrong))
            for _, flags, new in variants
        )
        print(f"seed {seed}: {wrong.sum()} of {len(true_labels)} wrong; cleanlab's best is {name}")
        results.append(
            [
                [np.sum(ours != true_labels), compute_f1(ours != given_labels, wrong), our_time],
                [np.sum(theirs != true_labels), their_f1, their_time],
            ]
        )
    ours, theirs = np.mean(results, axis=0)
    print(f"{'':10}{'wrong left':>12}{'right, %':>10}{'F1':>8}{'seconds':>9}")
    for name, (left, score, seconds) in (("trust", ours), ("cleanlab", theirs)):
        print(
            f"{name:10}{left:12.1f}{100 - 100 * left / len(true_labels):10.1f}"
            f"{score:8.3f}{seconds:9.1f}"
        )
    print("cleanlab's seconds include its tuning and all its variants.")
    return {
        "at most half the wrong labels": ours[0] <= theirs[0] / 2,
        "a higher F1": ours[1] > theirs[1],
    }


def generate_samples(samples, classes=CLASSES, noise=0.3, kind="random", seed=0):
    """Gaussian classes in 128 dimensions of falling variance, amid noise in all; unit length."""
    rng = np.random.default_rng([seed, 1])
    true_labels = np.arange(samples) % classes
    hidden = 0.45 * rng.standard_normal((classes, 128), np.float32)[true_labels]
    hidden += rng.standard_normal(hidden.shape, np.float32)
    mixing = rng.standard_normal((128, FEATURES), np.float32)
    X = hidden @ (mixing / np.sqrt(np.arange(1, 129, dtype=np.float32))[:, None])
    X += rng.standard_normal(X.shape, np.float32)
    return normalize_rows(X), true_labels, add_noise(true_labels, classes, noise, kind, seed)


def measure_repair(samples, options):
    X, true_labels, given_labels = generate_samples(
        samples, CLASSES, options.noise, options.kind, options.seed
    )
    repair_with_trust(X[true_labels < 5, :50], true_labels[true_labels < 5], options.seed)
    labels, seconds = measure_call(repair_with_trust, X, given_labels, options.seed)
    unit = 1 if sys.platform == "darwin" else 1024
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 1e9
    print(
        f"{samples:7,}{seconds:7.1f} s{gigabytes:6.2f} GB{np.mean(labels == true_labels):8.1%} "
        f"right"
    )
    return seconds, gigabytes


def measure_scaling(options):
    """Each size runs in a fresh process, whose peak memory includes the input."""
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        small, _, large = pool.map(measure_repair, (7_500, 15_000, 30_000), [options] * 3)
    return {"about linear in time": large[0] <= 5 * small[0], "within 6 GB": large[1] <= 6}


def load_pixels(directory):
    from dsc.datasets.listing import list_labelled_images
    from dsc.features.descriptors.global_descriptors import PixelDescriptor
    from dsc.imaging.decoding import decode_image, read_image_bytes

    listing = list_labelled_images(directory)
    rows = [PixelDescriptor()(decode_image(read_image_bytes(path), 300)) for path in listing.paths]
    return np.array(rows), listing.labels


def compute_stored_features(images, labels, store):
    """A job, its data set, and the Gram matrices of the default method's features."""
    from dsc.api.inputs import list_images
    from dsc.methods.pipeline_config import PipelineConfig
    from dsc.pipeline.extraction import extract_features
    from dsc.pipeline.stages.dataset import load_dataset
    from dsc.runtime.job import Job

    job = Job(store)
    dataset = load_dataset(job, list_images(images, labels))
    return (
        job,
        dataset,
        extract_features(job, PipelineConfig.from_settings(), dataset, np.arange(len(dataset)))[1],
    )


def compute_default_features(directory, store):
    """Coordinates of each picture once, and its label. The parts weigh alike."""
    job, images, grams = compute_stored_features(directory, None, store)
    rows = np.sort(np.unique(images.cluster_ids, return_index=True)[1])
    weights = np.ones(len(grams.table.parts))
    return embed_features(job, grams, rows, weights, len(rows), 0), images.labels[rows]


def run_cleanlab_on_ridge(ridge, penalties, given_labels, true_labels):
    """Its most labels right and its best F1. `ridge` is a `FullFeatureRidge` of all the rows."""
    from cleanlab.filter import find_label_issues
    from sklearn.linear_model import LogisticRegression

    def scores(labels, penalty):
        ridge.ridge = penalty
        return ridge(
            np.arange(len(labels)), np.eye(given_labels.max() + 1, dtype=np.float32)[labels]
        )

    model, wrong = LogisticRegression(alpha=0.01, max_iter=300), given_labels != true_labels
    trials = {
        item: predict_held_out(model, scores(given_labels, item), given_labels, 0)
        for item in penalties
    }
    penalty = max(
        trials,
        key=lambda item: np.log(trials[item][np.arange(len(given_labels)), given_labels]).sum(),
    )
    chances, classes = trials[penalty], trials[penalty].argmax(axis=1)
    flags = [find_label_issues(given_labels, chances, filter_by=rule, n_jobs=1) for rule in FILTERS]
    best = max(flags, key=lambda item: compute_f1(item, wrong))
    refitted = scores(np.where(best, classes, given_labels), penalty).argmax(axis=1)
    mended = [np.where(item, way, given_labels) for item in flags for way in (classes, refitted)]
    right = max(np.mean(item == true_labels) for item in mended)
    return right, max(
        compute_f1(item, wrong) for item in [*flags, *(new != given_labels for new in mended)]
    )


def compute_calibration_error(confidence, right):
    """Over 15 bins, of the rows that have a confidence."""
    judged = ~np.isnan(confidence)
    bins = np.minimum((15 * confidence[judged]).astype(int), 14)
    return np.abs(np.bincount(bins, confidence[judged] - right[judged])).sum() / judged.sum()


def measure_human_labels(directory, labels_path, row_range, store):
    """Yield a table row for `dsc.clean` on the true labels, and on each column of people's."""
    rows = read_csv(labels_path).iloc[slice(*row_range)]
    paths = [str(Path(directory, path)) for path in rows["path"]]
    rows["true"] = [Path(path).parent.name for path in paths]
    for column in ("true", "first", "majority"):
        given_labels, true_labels = rows[column].to_numpy(), rows["true"].to_numpy()
        table = dsc.clean(paths, list(given_labels), store=store)
        table, wrong, rate = (
            table.sort_index(),
            given_labels != true_labels,
            table.attrs["noise_rate"] or 0,
        )
        right = table["suggested"].to_numpy() == true_labels
        row = {"Labels": f"`{column}`", "Wrong": f"{wrong.mean():.1%}", "Estimated": f"{rate:.1%}"}
        row["Right after `trust`"] = f"{right.mean():.1%}"
        if column == "true":
            yield row
            continue
        score = compute_f1(table["finding"].isin(["wrong label", "doubtful"]).to_numpy(), wrong)
        error = compute_calibration_error(table["confidence"].to_numpy(), right)
        _, images, grams = compute_stored_features(paths, list(given_labels), store)
        every, true_labels = (
            np.arange(len(images)),
            np.searchsorted(images.classes, true_labels[images.positions]),
        )
        weights = tune_part_weights(grams, every, images.labels, images.cluster_ids, 0)
        ridge = FullFeatureRidge(grams, every, weights, 1.0, 0, images.cluster_ids)
        their_right, their_score = run_cleanlab_on_ridge(
            ridge, (1.6, 0.55, 0.2), images.labels, true_labels
        )
        yield row | {
            "After cleanlab": f"{their_right:.1%}",
            "F1 of `trust`, cleanlab": f"{score:.3f}, {their_score:.3f}",
            "Calibration error": f"{error:.3f}",
        }


def load_thumbnails(directory):
    """For each class, up to 200 images of 8 × 8 colour pixels."""

    def small(path):
        return np.float32(Image.open(path).convert("RGB").resize((8, 8), Image.Resampling.BOX))

    classes = sorted(item for item in Path(directory).iterdir() if item.is_dir())
    return [np.array([small(path) for path in sorted(item.iterdir())[:200]]) for item in classes]


def evaluate_clean_labels(options):
    """Sets of 2 to 4 classes of 10 to 200 images, in 8 × 8 or 2 × 2 pixels, with true labels."""
    sources, changed, total = [load_thumbnails(directory) for directory in options.no_harm], [], 0
    for index in range(100):
        rng, source = (
            np.random.default_rng([options.seed, index]),
            sources[index % len(sources)],
        )
        classes = rng.permutation(len(source))[: rng.integers(2, 5)]
        size, side = rng.choice([10, 25, 50, 100, 200]), rng.choice([2, 8])
        members = [rng.permutation(source[item])[:size] for item in classes]
        X = np.concatenate(members).reshape(-1, side, 8 // side, side, 8 // side, 3).mean((2, 4))
        true_labels = np.arange(len(members)).repeat([len(item) for item in members])
        changed.append(
            np.sum(repair_with_trust(X.reshape(len(X), -1), true_labels, index) != true_labels)
        )
        total += len(X)
    print(f"{sum(changed)} of {total:,} labels changed, in {np.count_nonzero(changed)} of 100 sets")
    return {"at most 0.2% of true labels change": sum(changed) <= 0.002 * total}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("images", nargs="?", help="a folder with one subfolder a class")
    source.add_argument("--features", help="an .npy matrix with a row a sample")
    source.add_argument("--scale", action="store_true", help="time and memory on synthetic rows")
    source.add_argument("--no-harm", nargs="+", metavar="IMAGES", help="folders to draw sets from")
    parser.add_argument("--default-features", action="store_true", help="in place of pixels")
    parser.add_argument("--store", help="for those features")
    parser.add_argument("--labels", help="an .npy vector of true labels, with --features")
    parser.add_argument("--per-class", type=int, help="samples drawn from each class (all)")
    parser.add_argument("--noise", type=float, default=0.3)
    parser.add_argument("--kind", choices=("random", "pair"), default="random")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if bool(options.features) != bool(options.labels):
        parser.error("--features and --labels go together")
    warnings.filterwarnings("ignore", module="cleanlab")
    if options.scale:
        targets = measure_scaling(options)
    elif options.no_harm:
        targets = evaluate_clean_labels(options)
    elif options.features:
        X = np.load(options.features).astype(np.float32)
        targets = compare_repairs(X, np.load(options.labels), options)
    elif options.default_features:
        targets = compare_repairs(*compute_default_features(options.images, options.store), options)
    else:
        targets = compare_repairs(*load_pixels(options.images), options)
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
