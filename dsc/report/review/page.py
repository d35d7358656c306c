"""Rendering of the label review as one HTML file."""

import re
from collections import Counter
from itertools import islice
from typing import Any

import numpy as np

from dsc.methods.pipeline_config import PipelineConfig
from dsc.pipeline.stages.cleaning import CleaningResult
from dsc.report.rendering import CARD_ASSETS, render_page
from dsc.report.review.data import build_review_data
from dsc.report.review.suspects import FINDING_DESCRIPTIONS, find_suspects
from dsc.storage.directory_names import find_common_directory, get_directory_name

MAX_CARDS = 20_000  # days of reviewing; a page with every image could be too large to open
# Concatenated in this order into one script, after the shared scripts.
_SCRIPTS = "data", "csv", "decisions", "card", "list", "files", "actions", "keys", "main"


def render_review_page(
    cleaning: CleaningResult, config: PipelineConfig, run_context: dict[str, Any]
) -> str:
    """Render the review of `cleaning`. `run_context` holds the run details for base.html."""
    dataset, findings_by_row, directory = (
        cleaning.dataset,
        find_suspects(cleaning),
        find_common_directory(list(map(cleaning.dataset.path, range(len(cleaning.dataset))))),
    )
    finding_counts = Counter(
        finding for findings in findings_by_row.values() for finding in findings
    )
    directory_name = get_directory_name(directory)
    data = build_review_data(cleaning, dict(islice(findings_by_row.items(), MAX_CARDS)))
    unscored_count = int(
        np.sum(np.isnan(cleaning.repair_result.confidence) & ~cleaning.repair_result.is_outlier)
    )
    return render_page(
        "review/page.html",
        *CARD_ASSETS,
        "review/review.css",
        *(f"review/{script}.js" for script in _SCRIPTS),
        image_sources="data: file:",
        run=run_context
        | {"warnings": _collect_warnings(cleaning, unscored_count, run_context["warnings"])},
        config=config,
        cleaning=cleaning,
        directory_name=directory_name,
        findings={
            key: (finding_counts[key], FINDING_DESCRIPTIONS[key])
            for key in FINDING_DESCRIPTIONS
            if finding_counts[key]
        },
        suspect_count=len(findings_by_row),
        unscored_count=unscored_count,
        reviewed_count=int(dataset.reviewed.sum()) + len(cleaning.excluded_records),
        data=data
        | {"directory": directory, "fileName": "-".join(re.findall(r"\w+", directory_name[:60]))},
    )


def _collect_warnings(
    cleaning: CleaningResult, unscored_count: int, run_warnings: list[str]
) -> list[str]:
    """Return the run's warnings, preceded by one about unscored labels if there are any.

    Warnings about duplicates and skipped files are dropped, since the page lists those anyway.
    """
    redundant_warnings = set(cleaning.dataset.warnings) - set(cleaning.dataset.listing_warnings)
    warnings = [warning for warning in run_warnings if warning not in redundant_warnings]
    if not unscored_count:
        return warnings
    reason = "Their classes have too few images"
    if cleaning.noise_rate is None:
        reason += ", or the features tell the classes apart too poorly"
    return [
        f"{unscored_count:,} of {len(cleaning.dataset):,} labels could not be judged. {reason}. "
        "No change is suggested for them, but that does not mean that they are right.",
        *warnings,
    ]
