"""The output of `dsc train` and `dsc evaluate` for the anomaly methods."""

from dsc.api.anomaly import evaluate_detectors, train_detector
from dsc.api.options import EvaluateOptions, TrainOptions
from dsc.cli.printing import print_plan, summarize_images
from dsc.cli.text import print_json, print_line, print_table
from dsc.pipeline.planning import Plan
from dsc.report.anomaly import METRIC_HEADINGS
from dsc.storage.urls import format_count, make_absolute_path, redact_url


def run_detector_training(options: TrainOptions) -> None:
    if isinstance(state := train_detector(options), Plan):
        print_plan(state, options.json_output)
        return
    assert options.out
    model, path = state.detector.model, redact_url(make_absolute_path(options.out))
    summary = model.summary
    if options.json_output:
        record = {"model": path, "method": model.method, "classes": model.classes}
        record |= model.describe()
        print_json(record | summary | summarize_images(len(state.images), state.images.skipped))
        return
    print_line(
        f"Saved {path}: {model.method}, {summary['normal_images']:,} images of the normal class "
        f"{model.normal_label!r}."
    )
    print_line(
        f"Threshold: {model.threshold:.2f}, for a false-positive rate of "
        f"{model.false_positive_rate:g} on held-out normal images."
    )
    if (recall := summary["cross_validated_recall"]) is not None:
        anomalies = format_count(summary["known_anomalies"], "anomalous image")
        print_line(f"Cross-validated recall: {recall:.1%} of {anomalies}.")


def run_detector_evaluation(options: EvaluateOptions) -> None:
    if isinstance(evaluation := evaluate_detectors(options), Plan):
        print_plan(evaluation, options.json_output)
        return
    rows, dataset = evaluation.build_method_rows(), evaluation.images
    if options.json_output:
        record = {
            "protocol": evaluation.protocol,
            "results": rows,
            "splits": evaluation.build_split_rows(),
        }
        print_json(summarize_images(len(dataset), dataset.skipped) | record)
        return
    names = [name for name in METRIC_HEADINGS if rows[0][name] is not None]
    print_table(
        ["method", *(f"{METRIC_HEADINGS[name]} %" for name in names)],
        [[row["method"], *(f"{100 * row[name]:.1f}" for name in names)] for row in rows],
    )
