"""Compare selected with random labels, with the true labels as the oracle.

python -m benchmarks.labelling.accuracy DIRECTORY... [--seeds 5] [--store DIRECTORY]

Labels are selected 24 at a time, as on the page. The default classifier trains on the full
features of the first labels of each order, and is scored on a fixed test set.
"""

import argparse
from collections import defaultdict
from pathlib import Path

import numpy as np

from benchmarks.labelling.pools import load_image_set
from benchmarks.markdown_tables import format_table
from dsc.classifiers.adaptive import AutoTunedRidge
from dsc.classifiers.dual import renumber_labels
from dsc.classifiers.linear import train_head
from dsc.classifiers.solver.grams import CachedGrams, GramProvider, compute_gram_tile
from dsc.classifiers.solver.runner import SolverRunner
from dsc.labelling.session import SCREEN_SIZE
from dsc.pipeline.active_learning import SAMPLE_SIZE
from dsc.runtime.job import Job
from dsc.selection.embedding import create_sketcher, fit_projection
from dsc.selection.learner import ActiveLearner

BUDGETS = 1, 2, 5, 20 / 3, 10, 40 / 3, 20  # labels per class
ESTIMATE_BUDGETS = 5, 10, 20
MAX_SEARCH_LABEL_COUNT = 1000  # for the rare class


def compute_sketches(table):
    sketcher, rows = create_sketcher(table.parts), np.arange(len(table))
    batches = table.batch_by_block(rows, 64)
    sketches = np.concatenate([sketcher(table.read(batch)) for batch in batches])
    return sketches[np.argsort(np.concatenate(batches))]


def embed_pool(sketches):
    projection, sample_embeddings = fit_projection(sketches[:SAMPLE_SIZE])
    return np.concatenate([sample_embeddings, projection.embed_sketches(sketches[SAMPLE_SIZE:])])


def create_learner(embeddings, labels, rows, seed):
    rows = np.array(rows, int)
    undecided_rows = np.setdiff1d(np.arange(len(labels)), rows)
    return ActiveLearner(embeddings, undecided_rows, rows, renumber_labels(labels[rows]), seed)


def simulate_labelling(embeddings, labels, max_count, seed, stop_class=None):
    """Return the rows in labelling order, up to `max_count` or a screen with `stop_class`."""
    rows = []
    while len(rows) < max_count and stop_class not in labels[rows].tolist():
        rows += create_learner(embeddings, labels, rows, seed).select_rows(SCREEN_SIZE)
    return np.array(rows[:max_count])


def compute_recalls(image_set, ordered_rows, label_counts):
    """Return the (budget, class) test recalls of models on prefixes of `ordered_rows`."""
    table, labels = image_set.table, image_set.labels
    rows, test_rows = np.sort(ordered_rows), np.flatnonzero(image_set.is_test)
    grams = compute_gram_tile(
        "linear", None, (table.take(np.append(rows, test_rows)), table.take(rows))
    )
    provider = GramProvider(
        SolverRunner(), table, cached=CachedGrams(rows, grams[:, : len(rows)].copy())
    )
    recalls = []
    for label_count in label_counts:
        training_rows = np.sort(ordered_rows[:label_count])
        classes, training_labels = np.unique(labels[training_rows], return_inverse=True)
        predicted = classes[0]
        if len(classes) > 1:
            _, weights, dual = train_head(
                AutoTunedRidge(), provider, training_rows, training_labels, 0
            )
            kernel = np.tensordot(weights.astype(np.float32), grams[:, len(rows) :], 1)[
                :, np.searchsorted(rows, training_rows)
            ]
            predicted = classes[dual.compute_scores(kernel).argmax(axis=1)]
        test_labels = labels[test_rows]
        recalls.append(
            np.bincount(test_labels, predicted == test_labels) / np.bincount(test_labels)
        )
    return np.array(recalls)


def measure_image_set(image_set, seeds):
    """Return lists of measurements, with an item for each seed, by name."""
    results, sketches = defaultdict(list), compute_sketches(image_set.table)
    class_count = image_set.labels.max() + 1
    label_counts = [round(budget * class_count) for budget in BUDGETS]
    for seed in seeds:
        rng = np.random.default_rng(seed)
        for kind, class_sizes in image_set.class_sizes.items():
            pool = image_set.draw_pool(class_sizes, rng)
            embeddings, labels = embed_pool(sketches[pool]), image_set.labels[pool]
            selected = simulate_labelling(embeddings, labels, label_counts[-1], seed)
            recalls = compute_recalls(image_set, pool[selected], label_counts)
            random_recalls = compute_recalls(
                image_set, rng.permutation(pool)[: label_counts[-1]], label_counts
            )
            results[kind, "selected"].append(100 * recalls.mean(axis=1))
            results[kind, "random"].append(100 * random_recalls.mean(axis=1))
            for index in map(BUDGETS.index, ESTIMATE_BUDGETS):
                learner = create_learner(embeddings, labels, selected[: label_counts[index]], seed)
                if (estimate := learner.estimate_accuracy()) is not None:
                    truth = np.average(recalls[index], weights=class_sizes)
                    results["estimate error"].append(100 * (estimate - truth))
        rare_class = rng.integers(class_count)
        pool = image_set.draw_pool(image_set.get_rare_class_sizes(rare_class), rng)
        labels = image_set.labels[pool]
        selected = simulate_labelling(
            embed_pool(sketches[pool]), labels, MAX_SEARCH_LABEL_COUNT, seed, rare_class
        )
        results["rare selected"].append(
            np.append(labels[selected] == rare_class, True).argmax() + 1
        )
        results["rare random"].append(
            (len(pool) + 1) / (np.sum(labels == rare_class) + 1)
        )  # expected
    return results


def print_results(results_by_set):
    """Print the means over seeds, for each set and over all sets."""
    results = list(results_by_set.values())
    pooled = {key: [item for result in results for item in result[key]] for key in results[0]}
    accuracy_rows, other_rows = [], []
    for name, result in (results_by_set | {"All": pooled}).items():
        for kind, order in (key for key in result if isinstance(key, tuple)):
            accuracies = zip(BUDGETS, np.mean(result[kind, order], axis=0), strict=True)
            row = {"Set": name, "Pool": kind, "Labels": order}
            accuracy_rows.append(row | {f"{budget:.3g}": value for budget, value in accuracies})
        other_rows.append(
            {
                "Set": name,
                "Estimate: mean error": f"{np.mean(result['estimate error']):+.1f}",
                "Mean absolute error": np.mean(np.abs(result["estimate error"])),
                "Labels to find 0.5%": np.mean(result["rare selected"]),
                "At random": np.mean(result["rare random"]),
            }
        )
    print(format_table(accuracy_rows), format_table(other_rows), sep="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directories", nargs="+", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--store")
    options, results = parser.parse_args(), {}
    for directory in options.directories:
        with Job(options.store) as job:
            results[directory.name] = measure_image_set(
                load_image_set(job, directory), range(options.seeds)
            )
    print_results(results)


if __name__ == "__main__":
    main()
