"""Rendering of the labelling page, whose script gets its cards from the server of `dsc label`."""

from dsc.report.rendering import CARD_ASSETS, render_page
from dsc.storage.directory_names import find_common_directory, get_directory_name
from dsc.storage.urls import quote_for_shell, redact_url

_ASSETS = "labelling.css", "state.js", "render.js", "actions.js", "main.js"


def render_labelling_page(image_paths: list[str], output_path: str) -> str:
    """Render the page that labels `image_paths` into the CSV at `output_path`."""
    directory = redact_url(find_common_directory(image_paths))
    return render_page(
        "labelling/page.html",
        *CARD_ASSETS,
        *(f"labelling/{name}" for name in _ASSETS),
        image_sources="'self' data:",
        connect_sources="'self'",
        directory_name=get_directory_name(directory),
        output_path=redact_url(output_path),
        train_command=format_train_command(output_path),
        data={"directory": directory},
    )


def format_train_command(output_path: str) -> str:
    """Return the command that trains on the CSV at `output_path`."""
    return f"dsc train {quote_for_shell(output_path)} --out model"
