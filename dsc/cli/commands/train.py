"""`dsc train`."""

from typing import Any

from dsc.api.options import TrainOptions
from dsc.api.train import plan_training, train_model
from dsc.cli.printing import print_plan, summarize_images
from dsc.cli.text import print_json, print_line
from dsc.methods.catalog import select_anomaly_methods
from dsc.storage.urls import format_truncated_list, make_absolute_path, redact_url
lazy from dsc.cli.anomaly import run_detector_training


def run_command(options: TrainOptions) -> None:
    if select_anomaly_methods(options.method):
        run_detector_training(options)
        return
    if options.dry_run:
        print_plan(plan_training(options), options.json_output)
        return
    assert options.out
    training = train_model(options)
    model, dataset, model_path = (
        training.model,
        training.images,
        redact_url(make_absolute_path(options.out)),
    )
    if options.json_output:
        summary = {"model": model_path, "method": model.method, "classes": model.classes}
        print_json(summary | model.summary | summarize_images(len(dataset), dataset.skipped))
        return
    print_line(
        f"Saved {model_path}: {model.method}, {len(dataset):,} images, {len(model.classes)} "
        f"classes."
    )
    if validation := model.summary.get("cross_validation"):
        _print_validation(validation)


def _print_validation(validation: dict[str, Any]) -> None:
    grouped_by = validation.get("grouped_by")
    group_note = f" of whole groups ({grouped_by})" if grouped_by else ""
    repair_note = ", against the labels before repair" if validation["repaired"] else ""
    print_line(
        f"Cross-validated accuracy: {_format_metric(validation, 'accuracy')}, "
        f"by {validation['how']}{group_note}{repair_note}."
    )
    print_line(f"Mean over classes: {_format_metric(validation, 'balanced_accuracy')}.")
    if untested_classes := validation["untested_classes"]:
        print_line(
            f"Both figures exclude the untested classes: "
            f"{format_truncated_list(untested_classes, 10)}."
        )
    if (auroc := validation.get("auroc")) is not None:
        print_line(f"AUROC: {auroc:.3f}.")
    if ungrouped := validation.get("ungrouped"):
        print_line(
            f"On new images of the same groups: {_format_metric(ungrouped, 'accuracy')}, "
            f"by {ungrouped['how']}."
        )


def _format_metric(validation: dict[str, Any], metric: str) -> str:
    low, high = validation[f"{metric}_interval"]
    return f"{validation[metric]:.1%} (95% interval {low:.1%} to {high:.1%})"
