import numpy as np
import pytest

from dsc.classifiers.pruning import MIN_SAMPLE_COUNT, prune_components
from dsc.classifiers.tuning import TuningResult, fit_balanced_ridge
from dsc.features.blocks import FeatureBlock
from dsc.features.coding.pca import normalize_rows
from dsc.methods.pipeline_config import PipelineConfig

RIDGE = 0.1


def run_pruning(signals, weights, components, sample_count=200):
    """Prune random blocks, whose class means are `signals` times as far apart as their noise."""
    rng, labels = np.random.default_rng(0), np.arange(sample_count) % 4
    rows = [
        normalize_rows(signal * np.eye(64)[labels] + rng.standard_normal((sample_count, 64)))
        for signal in signals
    ]
    grams = np.array([block @ block.T for block in rows], np.float32)
    blocks = [FeatureBlock(str(index), 64) for index in range(len(rows))]
    for block, component in zip(blocks, components, strict=True):
        block.component = component

    def compute_scores(block_weights):
        gram = np.tensordot(block_weights, grams, 1)
        return fit_balanced_ridge(gram, labels, RIDGE).held_out.scores

    tuned = TuningResult(np.array(weights), RIDGE, compute_scores(weights))
    pruned = prune_components(tuned, blocks, grams, labels)
    np.testing.assert_allclose(pruned.scores, compute_scores(pruned.weights), atol=1e-3)
    return pruned.weights


def test_light_noise_is_removed_and_light_signal_is_kept():
    weights = run_pruning([1, 0, 0, 6], [0.8, 0.04, 0.04, 0.12], [0, 1, 1, 2])
    np.testing.assert_allclose(weights, np.array([0.8, 0, 0, 0.12]) / 0.92)


def test_at_most_a_quarter_of_the_weight_is_removed():
    weights = run_pruning([9, 0, 0, 0], [0.67, 0.12, 0.1, 0.11], [0, 1, 2, 3])
    assert (weights > 0).tolist() == [True, True, False, False]


@pytest.mark.parametrize(
    ("weights", "components", "sample_count"),
    [
        ([0.8, 0.1, 0.1], [0, 1, 1], 200),
        ([0.8, 0.1, 0.1], [None, None, None], 200),
        ([0.8, 0.1, 0.1], [0, 1, 2], MIN_SAMPLE_COUNT - 1),
    ],
    ids=["heavy component", "no component", "few samples"],
)
def test_noise_is_kept(weights, components, sample_count):
    assert run_pruning([9, 0, 0], weights, components, sample_count).tolist() == weights


def test_default_blocks_name_their_channel_as_component():
    blocks = PipelineConfig.from_settings("residual", {}).features.parts
    assert [block.component for block in blocks] == [0, 0, 0, 1, 1, 2, 2, 3, 3, 4, 4, 4, None]
