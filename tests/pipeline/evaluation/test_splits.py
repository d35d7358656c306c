import numpy as np
import pytest
from sklearn import metrics as sklearn_metrics

from dsc.api.inputs import list_images
from dsc.datasets.manifest import LabelRecord, Manifest
from dsc.errors import InputError
from dsc.pipeline.evaluation import metrics
from dsc.pipeline.evaluation.splits import (
    SplitSpec,
    describe_validation_folds,
    make_validation_folds,
)
from dsc.pipeline.stages.dataset import assemble_dataset, create_placeholder_dataset
from dsc.pipeline.stages.scan import SCAN_DTYPE, ScanResults


def make_dataset(class_sizes, duplicate_count=0):
    """Build a data set whose last `duplicate_count` images repeat the first, in the last class."""
    labels = [f"c{c}" for c, size in enumerate(class_sizes) for _ in range(size)]
    pixel_hashes = [f"{index * 7919 % 10007:05}" for index in range(len(labels))]
    pixel_hashes, labels = (
        pixel_hashes + pixel_hashes[:duplicate_count],
        labels + labels[-1:] * duplicate_count,
    )
    paths = [f"/{label}/{index:03}.png" for index, label in enumerate(labels)]
    rows = np.zeros(len(paths), SCAN_DTYPE)
    rows["pixel_hash"] = pixel_hashes
    return assemble_dataset(list_images(paths, labels), ScanResults(rows, {}))


@pytest.mark.parametrize(
    "split_spec",
    [
        SplitSpec(),
        SplitSpec(folds=3),
        SplitSpec(8),
        SplitSpec(repeats=2),
        SplitSpec(8, split="first"),
    ],
)
def test_splits_share_no_group_and_always_train_on_dictionary_rows(split_spec):
    dataset = make_dataset([40, 20, 9, 1], duplicate_count=10)
    splits, dictionary_training_rows, _ = split_spec.make_splits(dataset, 0)
    assert len(dictionary_training_rows)
    for train, test in splits:
        assert sorted([*train, *test]) == list(range(len(dataset)))
        assert not set(dataset.groups[train]) & set(dataset.groups[test])
        assert set(dictionary_training_rows) <= set(train)


def test_random_splits_fill_class_quota_and_reserve_one_quarter():
    dataset = make_dataset([50, 30, 3])
    splits, dictionary_training_rows, _ = SplitSpec(20).make_splits(dataset, 0)
    assert len({tuple(train) for train, _ in splits}) == 10
    assert all(np.bincount(dataset.labels[train]).tolist() == [20, 20, 3] for train, _ in splits)
    assert np.bincount(dataset.labels[dictionary_training_rows]).tolist() == [5, 5, 3]


def test_folds_test_each_unreserved_image_once():
    dataset = make_dataset([100, 33])
    splits, dictionary_training_rows, _ = SplitSpec(folds=4).make_splits(dataset, 0)
    assert sorted(
        [*dictionary_training_rows, *np.concatenate([test for _, test in splits])]
    ) == list(range(133))
    assert all(np.bincount(dataset.labels[test])[1] in (7, 8) for _, test in splits)


def test_first_split_orders_by_filename():
    dataset = make_dataset([4, 4])
    ((train, _),), _, _ = SplitSpec(2, split="first").make_splits(dataset, 0)
    assert sorted(map(dataset.path, train)) == [
        "/c0/000.png",
        "/c0/001.png",
        "/c1/004.png",
        "/c1/005.png",
    ]


def test_empty_test_set_raises_input_error():
    with pytest.raises(InputError, match="largest class has 5"):
        SplitSpec(5).make_splits(make_dataset([5, 4]), 0)


def test_metrics_match_scikit_learn():
    rng = np.random.default_rng(0)
    true_labels = [rng.choice(4, 90, p=[0.5, 0.3, 0.1, 0.1]) for _ in range(5)]
    predictions = [np.where(rng.random(90) < 0.5, t, 0) for t in true_labels]
    assert metrics.kappa(true_labels[0], predictions[0]) == pytest.approx(
        sklearn_metrics.cohen_kappa_score(true_labels[0], predictions[0])
    )
    expected = sklearn_metrics.balanced_accuracy_score(true_labels[0], predictions[0])
    assert metrics.balanced_accuracy(true_labels[0], predictions[0]) == pytest.approx(expected)
    repair_scores = metrics.compute_repair_scores(
        np.array([0, 0, 0, 0]), np.array([1, 1, 0, 0]), np.array([0, 1, 0, 0])
    )
    assert repair_scores == {
        "labels_right": 0.75,
        "labels_changed": 0.25,
        "flag_precision": 1,
        "flag_recall": 0.5,
    }


@pytest.mark.parametrize(
    ("group_count", "expected"), [(4, "4 folds"), (40, "5 folds"), (4000, "2 of 5 folds")]
)
def test_large_set_is_validated_on_every_fold_if_groups_are_few(group_count, expected):
    records = [
        LabelRecord.from_label(str(row % 3), str(row % group_count)) for row in range(12_000)
    ]
    folds = make_validation_folds(create_placeholder_dataset(Manifest(records, records)), 0)
    assert describe_validation_folds(folds) == expected
