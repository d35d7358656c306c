"""Rendering of self-contained pages. A Content Security Policy blocks other scripts and loads."""

import re
from base64 import b64encode
from hashlib import sha256
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from dsc import __version__
from dsc.report.charts import COLOURS
from dsc.settings import format_setting_value
from dsc.storage.urls import redact_url

# The pictures, dialogs and keys of the review page and the labelling page.
CARD_ASSETS = tuple(
    f"shared/{name}" for name in ("cards.css", "dom.js", "picture.js", "dialogs.js", "keys.js")
)
_LOADER = PackageLoader("dsc.report")


def format_setting_label(value: Any) -> str:
    """Format a setting's value for display, without URL credentials or queries."""
    return redact_url(format_setting_value(value))


def _format_probability(probability: float) -> str:
    """Format `probability` as a percentage, never rounding to 0% or 100%: no model is certain."""
    if probability > 0.99:
        return ">99%"
    return "<1%" if probability < 0.01 else f"{probability:.0%}"


def _format_inline_code(message: str) -> Markup:
    """Escape `message`, and convert each span between backticks to a `code` element."""
    return Markup(re.sub("`([^`]+)`", r"<code>\1</code>", str(escape(message))))


def render_page(
    template_name: str,
    *assets: str,
    image_sources: str = "data:",
    connect_sources: str = "'none'",
    **context: Any,
) -> str:
    """Render a Jinja template to one HTML document.

    `assets` names .css and .js files, which are inlined in order. `image_sources` and
    `connect_sources` are the `img-src` and `connect-src` values of the Content Security Policy, and
    `context` holds the template variables.
    """
    environment = Environment(
        loader=_LOADER,
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["colours"] = COLOURS
    environment.filters.update(
        percent="{:.1%}".format,
        probability=_format_probability,
        inline_code=_format_inline_code,
        number="{:,}".format,
        setting=format_setting_label,
        basename=lambda path: path.replace("\\", "/").rpartition("/")[2],
    )
    asset_texts = {name: _LOADER.get_source(environment, name)[0] for name in ("page.css", *assets)}
    style, script = (
        "\n".join(text for name, text in asset_texts.items() if name.endswith(extension))
        for extension in (".css", ".js")
    )
    policy = (
        f"default-src 'none'; img-src {image_sources}; style-src {_compute_csp_hash(style)}; "
        f"script-src {_compute_csp_hash(script)}; base-uri 'none'; form-action 'none'; "
        f"connect-src {connect_sources}"
    )
    return environment.get_template(template_name).render(
        context, style=Markup(style), script=Markup(script), policy=policy, version=__version__
    )


def _compute_csp_hash(text: str) -> str:
    return f"'sha256-{b64encode(sha256(text.encode()).digest()).decode()}'"
