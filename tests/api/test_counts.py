"""`predict` with counts, groups, priors, a false positive rate and the shift test."""

import csv
import re
import shlex
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

import dsc
from dsc.api.options import PredictOptions
from dsc.api.predict import predict_table
from dsc.errors import InputError
from dsc.model.file import read_model, write_model
from tests.helpers import FAST_PCA_OPTIONS, run_dsc
from tests.runtime.trial import start_in_process_cluster

GROUP_OPTIONS = ["--group", r"slide-(\w+)_"]
# The numbers of good and of defective images.
SLIDE_COUNTS = {"a": (190, 10), "b": (30, 30), "stained": (20, 20), "tiny": (3, 0)}
BRIGHT_SPOT = np.pad(np.ones((8, 8)), 4)
STRIPES = np.tile([[1], [1], [-1], [-1]], (4, 16))


def write_cells(directory, counts, prefix, rng, labels=("good", "defect"), offset=0):
    """Write noisy images. A defective one has a spot that is faint enough to cause errors."""
    for amplitude, label, count in zip((1, -1), labels, counts, strict=True):
        (directory / label).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            contrast = 12 * (amplitude + rng.normal(0, 0.7))
            pixels = 128 + contrast * BRIGHT_SPOT + rng.normal(0, 10, (16, 16)) + offset
            image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
            image.save(directory / label / f"{prefix}_{index}.png")
    return directory


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    directory, rng = tmp_path_factory.mktemp("counts"), np.random.default_rng(0)
    write_cells(directory / "train", (300, 150), "cell", rng)
    for name, counts in SLIDE_COUNTS.items():
        write_cells(
            directory / "new",
            counts,
            f"slide-{name}",
            rng,
            offset=70 * STRIPES * (name == "stained"),
        )
    run_dsc("train", directory / "train", "--out", directory / "model", *FAST_PCA_OPTIONS)
    return directory


@pytest.fixture(scope="module")
def classifier(directory):
    return dsc.load(directory / "model")


@pytest.fixture(scope="module")
def counted_run(directory):
    """The result of a run by group, which also writes counts.csv and report.html."""
    outputs = ["--counts", directory / "counts.csv", "--report", directory / "report.html"]
    arguments = directory / "model", directory / "new", *GROUP_OPTIONS, *outputs, "--json"
    return run_dsc("predict", *arguments)


def list_slide(directory, name):
    return sorted((directory / "new").glob(f"*/slide-{name}_*"))


def test_counts_correct_the_predicted_labels_in_each_group(directory, counted_run):
    with (directory / "counts.csv").open() as file:
        assert file.readline() == (
            "group,label,image_count,predicted_count,estimated_count,count_low,count_high,shifted\n"
        )
        shifted_by_group = {row[0]: row[-1] for row in csv.reader(file)}
    assert shifted_by_group == {"a": "false", "b": "false", "stained": "true", "tiny": ""}
    rows = {row["group"]: row for row in counted_run.json["counts"] if row["label"] == "defect"}
    for name in "ab":
        assert rows[name]["count_low"] <= SLIDE_COUNTS[name][1] <= rows[name]["count_high"]
        assert rows[name]["image_count"] == sum(SLIDE_COUNTS[name])
        assert rows[name]["predicted_count"] == sum(
            f"slide-{name}_" in row["path"] and row["label"] == "defect"
            for row in counted_run.json["predictions"]
        )
    assert abs(rows["a"]["estimated_count"] - 10) < abs(rows["a"]["predicted_count"] - 10) / 2


def test_closing_line_gives_counts_unfamiliar_images_and_shift(directory, counted_run):
    unfamiliar_count = sum(row["unfamiliar"] for row in counted_run.json["predictions"])
    assert re.fullmatch(
        rf"303 images, estimated: good \d+ \(\d+ to \d+\), defect .*; {unfamiliar_count} "
        r"unfamiliar; 1 of 3 tested groups shifted .* unreliable: 'stained'\.",
        counted_run.stderr.splitlines()[-1],
    )
    result = run_dsc("predict", directory / "model", *list_slide(directory, "a"))
    good_count = sum(row["label"] == "good" for row in result.rows)
    closing_line = result.stderr.splitlines()[-1]
    assert closing_line.startswith(f"200 images, predicted: good {good_count}, defect")
    assert closing_line.endswith("; no shift.")


def test_report_shows_unfamiliar_then_least_certain_images(directory, counted_run):
    page, rows = (directory / "report.html").read_text(), counted_run.json["predictions"]
    assert page.index('id="counts"') < page.index('id="groups"') < page.index('id="predictions"')
    row_by_path = {row["path"]: row for row in rows}
    shown = [row_by_path[path] for path in re.findall(r'<code class="path">(.*?)</code>', page)]
    assert [row["unfamiliar"] for row in shown] == [True] * 32 + [False] * 16
    familiar_scores = sorted(row["score"] for row in rows if not row["unfamiliar"])
    assert [row["score"] for row in shown[32:]] == familiar_scores[:16]
    listed_paths = re.search(r'id="unfamiliar".*?<pre>(.*?)</pre>', page, re.S)[1].split("\n")
    assert sorted(listed_paths) == sorted(row["path"] for row in rows if row["unfamiliar"])


def test_python_tables_match_the_command(directory, classifier, counted_run):
    assert (
        classifier.predict_table(directory / "new").to_dict("records")
        == (counted_run.json["predictions"])
    )
    by_expression = classifier.estimate_counts(directory / "new", group=GROUP_OPTIONS[1])
    assert by_expression.to_dict("records") == counted_run.json["counts"]
    paths = list_slide(directory, "b")
    arrays = [np.asarray(Image.open(path)) for path in paths]
    expected = by_expression[by_expression.group == "b"].to_dict("records")
    assert classifier.estimate_counts(arrays, ["b"] * 60).to_dict("records") == expected
    by_pattern = classifier.estimate_counts(paths, pattern="slide-{group}_*")
    assert by_pattern.to_dict("records") == expected
    assert classifier.predict_table(arrays[:2]).path.tolist() == ["image 0", "image 1"]
    with pytest.raises(InputError, match="60 images and 1 groups"):
        classifier.estimate_counts(paths, ["b"])


def test_counts_are_the_same_on_a_cluster_and_after_resuming(directory, counted_run, tmp_path):
    options = {"model": directory / "model", "sources": [str(directory / "new")]}
    options |= {"group": GROUP_OPTIONS[1], "counts": tmp_path / "counts.csv"}

    def interrupt_prediction(batch):
        if any("slide-b" in row[0] and "good" in Path(row[0]).parts for row in batch.rows):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        predict_table(PredictOptions(**options), interrupt_prediction)
    assert predict_table(PredictOptions(**options, dry_run=True)).lines[0].stored > 0.5
    with start_in_process_cluster(2) as client:
        predict_table(PredictOptions(**options, client=client))
    assert (tmp_path / "counts.csv").read_text() == (directory / "counts.csv").read_text()


def test_priors_follow_bayes_rule_in_each_group(directory, classifier, counted_run):
    def compute_defect_odds(priors):
        table = classifier.predict_table(directory / "new", priors=priors, group=GROUP_OPTIONS[1])
        probabilities = np.where(table.label == "defect", table.score, 1 - table.score)
        return table.assign(
            probability=probabilities, odds=probabilities / (1.00001 - probabilities)
        )

    uniform, training, estimated = map(compute_defect_odds, ("uniform", "training", "estimated"))
    assert estimated[uniform.unfamiliar].equals(uniform[uniform.unfamiliar])
    is_precise = ~uniform.unfamiliar & training.probability.between(0.2, 0.8)
    for row in counted_run.json["counts"][:4:2]:
        is_in_group = uniform.path.str.contains(f"slide-{row['group']}_")
        count = row["estimated_count"]
        prior_odds = (count + 0.5) / (row["image_count"] - count + 0.5)
        odds_ratios = (estimated.odds / training.odds)[is_precise & is_in_group]
        assert len(odds_ratios)
        np.testing.assert_allclose(odds_ratios, prior_odds / (150 / 300), rtol=0.03)
    is_slide_a = uniform.path.str.contains("slide-a_")
    errors = [abs(table.probability[is_slide_a].sum() - 10) for table in (estimated, uniform)]
    assert errors[0] < errors[1] / 3


def test_false_positive_rate_sets_the_threshold(directory, classifier):
    paths = list_slide(directory, "a")
    flagged_counts = []
    for rate in (0.02, 0.3):
        table = classifier.predict_table(paths, false_positive_rate=rate)
        flagged_counts.append((table.label[table.path.str.contains("/good/")] == "defect").sum())
    assert flagged_counts[0] <= 0.05 * 190 and 0.2 * 190 < flagged_counts[1] < 0.4 * 190
    assert table.score.min() < 0.5  # the score remains the probability of the label


def test_rate_given_to_train_is_the_default_everywhere(directory, classifier, tmp_path):
    arguments = directory / "train", "--out", tmp_path / "model", *FAST_PCA_OPTIONS
    result = run_dsc("train", *arguments, "--false-positive-rate", 0.3)
    assert "30% on 'good', the held-out recall of 'defect'" in result.stderr
    quantifier, paths = classifier.model_.quantifier, list_slide(directory, "b")
    auroc = roc_auc_score(quantifier.labels, np.diff(quantifier.scores)[:, 0])
    assert f"AUROC: {auroc:.3f}." in result.stdout
    expected = classifier.predict_table(paths, false_positive_rate=0.3).label.tolist()
    assert [row["label"] for row in run_dsc("predict", tmp_path / "model", *paths).rows] == expected
    assert dsc.load(tmp_path / "model").predict(paths).tolist() == expected
    assert classifier.predict(paths).tolist() != expected


def test_evaluate_reports_auroc_and_recall_at_the_rate(directory, classifier):
    paths = list_slide(directory, "b")
    labels = np.array([path.parent.name for path in paths])
    probabilities = classifier.predict_proba(paths)[:, 0]
    table = dsc.evaluate(paths, labels, model=classifier, false_positive_rate=0.1).table
    assert table.auroc[0] == pytest.approx(roc_auc_score(labels == "defect", probabilities))
    third_highest = np.sort(probabilities[labels == "good"])[-3]
    assert table.recall_at_rate[0] == np.mean(probabilities[labels == "defect"] > third_highest)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--false-positive-rate", 0.001], "needs 999 held-out images of 'good', not 300"),
        (
            ["--false-positive-rate", 0.1, "--normal-label", "ok"],
            "the classes are 'defect', 'good'",
        ),
        (["--normal-label", "good"], "needs --false-positive-rate"),
        (["--group", "patient(.)", "--counts", "a.csv"], "finds no group in any path"),
        (["--group", "("], "not a regular expression"),
        (["--counts", "a.csv", "--out", "a.csv"], "must be different paths"),
    ],
)
def test_invalid_options_are_rejected(directory, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_dsc("predict", directory / "model", directory / "new", *options, status=2)
    assert message in result.stderr and not result.stdout and not any(tmp_path.iterdir())


def test_false_positive_rate_needs_two_classes_before_training(textures, tmp_path):
    result = run_dsc("train", textures, "--out", tmp_path, "--false-positive-rate", 0.1, status=2)
    assert "needs 2 classes, not 3" in result.stderr


def test_model_without_statistics_predicts_and_names_its_limits(directory, classifier, tmp_path):
    model, paths = classifier.model_, list_slide(directory, "tiny")
    detector = replace(model.ood_detector, shift_test=None)
    replace(model, quantifier=None, ood_detector=detector).save(tmp_path / "model")
    result = run_dsc("predict", tmp_path / "model", *paths, "--report", tmp_path / "report.html")
    assert result.stdout == run_dsc("predict", directory / "model", *paths).stdout
    assert "this model has no shift test" in result.stderr
    assert "cannot correct the counts" in (tmp_path / "report.html").read_text()
    for option in (
        ("--counts", tmp_path / "counts.csv"),
        ("--priors", "training"),
        ("--false-positive-rate", 0.1),
    ):
        error = run_dsc("predict", tmp_path / "model", *paths, *option, status=2).stderr
        assert option[0] in error and "Train it again" in error


@pytest.mark.parametrize("name", ["quantifier.labels", "familiarity.shift_test.class_means"])
def test_inconsistent_saved_statistics_are_rejected(directory, tmp_path, name):
    arrays, record = read_model(str(directory / "model"))
    write_model(str(tmp_path / "model"), arrays | {name: arrays[name][:-1]}, record, False)
    with pytest.raises(InputError, match=r"not a model that dsc wrote: the .* have shape"):
        dsc.load(tmp_path / "model")


def test_documented_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for name, slide in [*(("malaria", slide) for slide in range(5)), ("new-slides", 5)]:
        write_cells(tmp_path / name, (12, 12), f"C{slide}", rng, ("Uninfected", "Parasitized"))
    page = (Path(__file__).parents[2] / "docs" / "counts.md").read_text()
    for command, *arguments in map(shlex.split, re.findall("^dsc (.*)", page, re.M)):
        run_dsc(command, *arguments, *(FAST_PCA_OPTIONS if command == "train" else ()))
    variables = {}
    exec(re.search("```python\n(.*?)```", page, re.S)[1], variables)
    assert Path("counts.csv").read_text().splitlines()[1].startswith("C5,Parasitized,24,")
    assert variables["counts"].estimated_count.sum() == pytest.approx(len(variables["table"]))
