"""The JSON data of the review page's script, which identifies an image by its CSV line index."""

import csv
import io
from collections import Counter
from collections.abc import Iterable, Sequence
from hashlib import sha256
from typing import Any

import numpy as np

from dsc.datasets.sources import format_csv_path
from dsc.pipeline.stages.cleaning import CleaningResult
from dsc.pipeline.stages.dataset import Dataset
from dsc.report.review.suspects import group_exact_duplicates, select_class_examples
from dsc.report.review.thumbnails import compute_thumbnail_size, encode_review_thumbnails
from dsc.storage.csv_output import write_rows
from dsc.storage.urls import redact_url

MAX_DISPLAYED_DUPLICATES = 2  # per card
MAX_EXAMPLE_SIZE = 256
VERY_LIKELY_THRESHOLD = 0.99  # above this, a percentage would overstate the precision
_FINDINGS_WITH_ALTERNATIVE = {"doubtful", "least trusted"}


def build_review_data(cleaning: CleaningResult, suspects: dict[int, list[str]]) -> dict[str, Any]:
    """Return a card for each of `suspects`, the images on those cards, and the complete CSV."""
    dataset, line_of_row = cleaning.dataset, np.argsort(cleaning.order).tolist()
    duplicate_groups, cards, displayed_rows = (
        group_exact_duplicates(dataset),
        [],
        dict.fromkeys(suspects),
    )
    for row, findings in suspects.items():
        duplicate_rows = duplicate_groups.get(dataset.pixel_ids[row], [row])
        displayed_duplicates = [
            other for other in duplicate_rows[: MAX_DISPLAYED_DUPLICATES + 1] if other != row
        ][:MAX_DISPLAYED_DUPLICATES]
        displayed_rows |= dict.fromkeys(displayed_duplicates)
        cards.append(
            {
                "line": line_of_row[row],
                "findings": findings,
                "duplicates": [line_of_row[other] for other in displayed_duplicates],
                "hiddenDuplicateCount": len(duplicate_rows) - 1 - len(displayed_duplicates),
                **_describe_suggestion(cleaning, row, findings),
            }
        )
    card_classes = {card[field] for card in cards for field in ("given", "alternative")}
    examples_by_class = select_class_examples(
        cleaning,
        {class_id for class_id, name in enumerate(dataset.classes) if name in card_classes},
    )
    max_size = compute_thumbnail_size(len(displayed_rows))
    example_rows = [
        row
        for rows in examples_by_class.values()
        for row in rows.tolist()
        if row not in displayed_rows
    ]
    thumbnails = encode_review_thumbnails(
        dataset, [*displayed_rows], max_size
    ) | encode_review_thumbnails(dataset, example_rows, min(max_size, MAX_EXAMPLE_SIZE))
    storage_keys, csv_rows = _compute_storage_keys(dataset), cleaning.build_csv_rows()
    return {
        "columns": cleaning.columns,
        "lines": _format_csv_lines((redact_url(path), *cells) for path, *cells in csv_rows),
        # A report holds no URL query. The script restores these paths from the user's CSV.
        "pathDigests": {
            index: sha256(_escape_csv_cell(path).encode()).hexdigest()[:20]
            for index, (path, *_) in enumerate(csv_rows)
            if redact_url(path) != path
        },
        "datasetId": _compute_dataset_id(dataset),
        "roundId": sha256(ascii(csv_rows).encode()).hexdigest()[:14],
        "keys": [storage_keys[row] for row in cleaning.order],
        "cells": [[name, _escape_csv_cell(name)] for name in dataset.classes],
        "cards": cards,
        "examples": [
            [dataset.classes[class_id], [line_of_row[example_row] for example_row in rows]]
            for class_id, rows in examples_by_class.items()
        ],
        "images": {
            line_of_row[row]: {
                "path": dataset.path(row),
                "label": dataset.classes[dataset.labels[row]],
            }
            | thumbnails.get(row, {})
            for row in [*displayed_rows, *example_rows]
        },
    }


def _describe_suggestion(cleaning: CleaningResult, row: int, findings: list[str]) -> dict[str, Any]:
    """Return the given and suggested labels, the confidence, and the class to compare with."""
    class_names, repair_result = cleaning.dataset.classes, cleaning.repair_result
    given_label, suggested_label = (
        class_names[cleaning.dataset.labels[row]],
        class_names[repair_result.labels[row]],
    )
    alternative = None
    if suggested_label != given_label:
        alternative = suggested_label
    elif (
        _FINDINGS_WITH_ALTERNATIVE.intersection(findings)
        and repair_result.alternatives is not None
        and repair_result.alternatives[row] >= 0
    ):
        alternative = class_names[repair_result.alternatives[row]]
    confidence_text = _format_confidence(repair_result.confidence[row])
    return {
        "given": given_label,
        "suggested": suggested_label,
        "alternative": alternative,
        "confidenceText": confidence_text,
    }


def _format_confidence(confidence: float) -> str:
    if np.isnan(confidence):
        return ""
    return "very likely" if confidence >= VERY_LIKELY_THRESHOLD else f"{confidence:.0%} likely"


def _compute_dataset_id(dataset: Dataset) -> str:
    """Hash all pixels and given labels. The browser stores decisions separately for each id."""
    given_labels = [record.given for record in dataset.records]
    pairs = sorted(zip(dataset.pixel_hashes, given_labels, strict=True))
    return sha256(ascii(pairs).encode()).hexdigest()[:14]


def _compute_storage_keys(dataset: Dataset) -> list[list[str]]:
    """Return, for each row, the localStorage keys of its decision.

    One key hashes the pixels and the given label, so it remains valid if the file is moved. Exact
    duplicates would collide on it, so they have only the other key, which also hashes the path. A
    previously reviewed row has no keys, because the CSV takes precedence.
    """
    identities = [
        (pixel_hash, record.given)
        for pixel_hash, record in zip(dataset.pixel_hashes, dataset.records, strict=True)
    ]
    counts, storage_keys = Counter(identities), []
    for row, identity in enumerate(identities):
        path = format_csv_path(dataset.sources[row], dataset.positions[row])
        key_inputs: list[object] = [(*identity, path)]
        if counts[identity] == 1:
            key_inputs.append(identity)
        digests = [sha256(ascii(key_input).encode()).hexdigest()[:14] for key_input in key_inputs]
        storage_keys.append([] if dataset.reviewed[row] else digests)
    return storage_keys


def _format_csv_lines(rows: Iterable[Sequence[Any]]) -> list[str]:
    """Format each row as `dsc clean` writes it."""
    lines = []
    for row in rows:
        write_rows(buffer := io.StringIO(), [row])
        lines.append(buffer.getvalue())
    return lines


def _escape_csv_cell(text: str) -> str:
    """Return `text` escaped as in a written CSV, so that spreadsheets do not evaluate it."""
    return next(csv.reader(_format_csv_lines([[text]])))[0]
