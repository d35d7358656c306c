"""Markdown tables of measurements, and their replacement in the manual."""

import re
from pathlib import Path

DOCS_DIRECTORY = Path(__file__).parents[1] / "docs"


def format_table(rows):
    """Format one dict per row. A row may omit columns, and a number gets three digits."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, *([_format_cell(row.get(column, "")) for column in columns] for row in rows)]
    header, *body = ("| " + " | ".join(cells) + " |" for cells in lines)
    return "\n".join([header, "|---" * len(columns) + "|", *body])


def replace_table(name, table_text):
    """Replace the manual's table that follows the line `<!-- name -->`."""
    pattern = re.compile(rf"(?<=<!-- {re.escape(name)} -->\n)(?:\|.*\n)*")
    (page,) = (page for page in DOCS_DIRECTORY.glob("*.md") if pattern.search(page.read_text()))
    page.write_text(pattern.sub(lambda _: f"{table_text}\n", page.read_text()))


def _format_cell(value):
    if isinstance(value, str):
        return value
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
