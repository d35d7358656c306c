"""`dsc evaluate`."""

from dsc.api.evaluate import is_anomaly_evaluation, plan_evaluation, run_evaluation
from dsc.api.options import EvaluateOptions
from dsc.cli.printing import print_plan, summarize_images
from dsc.cli.text import print_json, print_table
from dsc.pipeline.evaluation.results import VariantResult
from dsc.settings import format_setting_value
lazy from dsc.cli.anomaly import run_detector_evaluation

_METRIC_HEADINGS = {
    "accuracy": "accuracy %",
    "balanced_accuracy": "per class %",
    "kappa": "kappa",
    "auroc": "AUROC",
    "recall_at_rate": "recall at the rate %",
    "calibration_error": "calibration error",
    "labels_right": "labels right %",
    "flag_precision": "precision %",
    "flag_recall": "recall %",
}


def run_command(options: EvaluateOptions) -> None:
    if is_anomaly_evaluation(options):
        run_detector_evaluation(options)
        return
    if options.dry_run:
        print_plan(plan_evaluation(options), options.json_output)
        return
    evaluation = run_evaluation(options)
    dataset, results = evaluation.images, evaluation.results
    if options.json_output:
        summary = {"classes": dataset.classes, "left_out": evaluation.left_out}
        result_records = [
            result.as_json() | {"untested_classes": dataset.find_absent_classes(result.test_rows)}
            for result in results
        ]
        print_json(
            summarize_images(len(dataset), dataset.skipped) | summary | {"results": result_records}
        )
        return
    rows = [_format_result_row(result, results) for result in results]
    header = list(dict.fromkeys(heading for row in rows for heading in row))
    header.sort(key=lambda heading: heading.startswith("from the best"))
    print_table(header, [[row.get(heading, "") for heading in header] for row in rows])


def _format_result_row(result: VariantResult, results: list[VariantResult]) -> dict[str, str]:
    row = {"method": result.method}
    if any(other.point for other in results):
        row["grid"] = " ".join(
            f"{key}={format_setting_value(value)}" for key, value in result.point.items()
        )
    if any(other.noise.rate for other in results):
        row["noise"] = f"{result.noise.rate:g}"
    if any(other.repair != "none" for other in results):
        row["repair"] = result.repair
    for name, heading in _METRIC_HEADINGS.items():
        if mean_and_std := result.scores.get(name):
            scale, decimal_count = (100, 1) if heading.endswith("%") else (1, 3)
            displayed_values = mean_and_std if len(result.splits.splits) > 1 else mean_and_std[:1]
            prefix = "training " if result.on_training_images else ""
            row[prefix + heading] = " ± ".join(
                f"{scale * value:.{decimal_count}f}" for value in displayed_values
            )
    if difference := result.behind_best:
        interval = (
            f"{100 * difference.mean:+.1f} ({100 * difference.low:+.1f} to "
            f"{100 * difference.high:+.1f})"
        )
        has_multiple_groups = any(
            other.splits is not result.splits or other.noise != result.noise for other in results
        )
        best_label = "best at this size and noise" if has_multiple_groups else "best"
        row["from the best (95%)"] = interval if any(difference) else best_label
    return row
