"""Measure the manual's accuracy tables again, and replace them in docs/.

    python -m benchmarks.results DATA [TABLE ...] [--store DIR]

DATA holds the image sets, one directory each, and CIFAR-10N's labels as cifar10n.csv. In the
manual, a table follows the line `<!-- TABLE -->`.
"""

import argparse
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import dsc
from benchmarks import duplicates, ood, repair_small_sets
from benchmarks.accuracy.__main__ import format_accuracies, parse_options, run_trial
from benchmarks.markdown_tables import format_table, replace_table
lazy from benchmarks import repair  # imports cleanlab

TITLES = {
    "cifar10": "CIFAR-10",
    "eurosat": "EuroSAT",
    "malaria": "Malaria cells",
    "imagenette": "Imagenette",
    "caltech101": "Caltech-101",
    "scene15": "Scene-15",
    "corel10": "Corel-10",
    "kth-tips": "KTH-TIPS",
    "yaleb": "Extended Yale B",
    "digits": "Digits",
}
CODING_METHODS = (
    "bow,spm,scspm,rss,lscspm,endl,nensc,lap-nmf-spm,llc,nn-llc,lap-llc,hillc,"
    "nllsc,nllsc-ci,eh-nlsc"
)
CODING_PROTOCOLS = {"corel10": "corel10", "scene15": "scene15", "caltech101": "caltech101-30"}
PALM_CELLS = {"wavelet": "Wavelet", "gradients": "Gradient histograms"}
SIPB_COLUMNS = {
    "LRPP": ("lrpp", "none"),
    "GRR": ("grr", "none"),
    "RGC, LRPP": ("lrpp", "rgc"),
    "SIPB, LRPP": ("lrpp", "sipb"),
    "`trust`, LRPP": ("lrpp", "trust"),
}


def measure_default(data, store):
    options = parse_options([str(data), "--store", store, "--test-images", "2000"])
    for name, title in TITLES.items():
        trials, accuracies = run_trial(name, options)
        yield {
            "Set": title,
            "Training a class": trials.protocol.train_per_class,
            "Accuracy": format_accuracies(accuracies["residual"]),
        }


def measure_unlabelled(data, store):
    arguments = ["--trial", "unlabelled", "--repeats", "1", "--test-images", "400"]
    options = parse_options([str(data), "--store", store, *arguments])
    headings = "Alone", "Balanced", "Classes from 10 to 1", "A fifth from another set"
    for name in ("cifar10", "eurosat", "malaria", "scene15", "kth-tips"):
        _, accuracies = run_trial(name, options)
        cells = (format_accuracies(column) for _, column in accuracies.items())
        yield {"Set": TITLES[name]} | dict(zip(headings, cells, strict=True))


def measure_ood(data, store):
    for name in ("kth-tips", "eurosat", "malaria", "yaleb"):
        yield {"Set": TITLES[name]} | ood.measure_junk_detection(data, name, "residual")


def measure_duplicates(data, store):
    for name in ("corel10", "kth-tips", "eurosat", "malaria"):
        with TemporaryDirectory() as directory:
            paths, rng = duplicates.list_paths(data, name), np.random.default_rng(1)
            yield {"Set": TITLES[name]} | duplicates.measure_search(paths, Path(directory), rng)


def measure_human_labels(data, store):
    return repair.measure_human_labels(
        data / "cifar10", data / "cifar10n.csv", (10_000, 20_000), store
    )


def measure_small_sets(data, store):
    names = "eurosat", "malaria", "kth-tips", "corel10", "scene15", "yaleb"
    draws = repair_small_sets.measure_draws([data / name for name in names], range(100, 107), store)
    removed = 100 * repair_small_sets.select_removed_fractions(draws)
    for name, rows in [*removed.groupby("set"), ("All", removed)]:
        plain, copied = (f"{cells.mean():.0f}, {cells.min():.0f}" for _, cells in rows.items())
        yield {
            "Set": TITLES.get(name, name),
            "Draws": len(rows),
            "Errors removed, %: mean, worst": plain,
            "With duplicates": copied,
        }


def measure_coding(data, store):
    for method in CODING_METHODS.split(","):
        row = {"Method": f"`{method}`"}
        for name, protocol in CODING_PROTOCOLS.items():
            result = dsc.evaluate(data / name, config=protocol, method=method, store=store)
            row[TITLES[name]] = format_accuracies(100 * result.splits["balanced_accuracy"])
        yield row


def measure_palms(data, store):
    table = dsc.evaluate(data / "palmprint", config="palmprint", store=store).table
    for method, rows in table[table["method"] != "aligned"].groupby("method", sort=False):
        yield {"Method": f"`{method}`"} | {
            title: " / ".join(
                f"{100 * value:.1f}" for value in rows[rows["input"] == name].accuracy
            )
            for name, title in PALM_CELLS.items()
        }


def measure_sipb(data, store):
    table = dsc.evaluate(data / "yaleb", config="yaleb-noise", repeats=3, store=store).table
    accuracies = 100 * table.pivot_table("accuracy", "label_noise", ["method", "repair"])
    rows = {f"{rate:.0%}": accuracies.loc[rate] for rate in (0.1, 0.2, 0.3, 0.4)}
    for name, row in (rows | {"Mean of 5% to 40%": accuracies.mean()}).items():
        yield {"Noise": name} | {title: f"{row[key]:.1f}" for title, key in SIPB_COLUMNS.items()}


TABLES = {
    "default": measure_default,
    "unlabelled": measure_unlabelled,
    "ood": measure_ood,
    "duplicates": measure_duplicates,
    "human-labels": measure_human_labels,
    "small-sets": measure_small_sets,
    "coding": measure_coding,
    "palms": measure_palms,
    "sipb": measure_sipb,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("tables", nargs="*", choices=TABLES, help="by default, all")
    parser.add_argument("--store", help="to keep the features for another run")
    options = parser.parse_args()
    warnings.simplefilter("ignore", UserWarning)
    for name in options.tables or TABLES:
        with TemporaryDirectory() as temp_store:
            table_text = format_table(list(TABLES[name](options.data, options.store or temp_store)))
        print(f"{name}\n{table_text}\n", flush=True)
        replace_table(name, table_text)


if __name__ == "__main__":
    main()
