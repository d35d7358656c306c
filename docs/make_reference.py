"""Write docs/reference.md from the commands' help and the docstrings.

python -m docs.make_reference
"""

import inspect
import re
import textwrap
from collections import Counter
from pathlib import Path

import typer

import dsc
from dsc.cli.main import app
from dsc.pipeline.evaluation.results import Evaluation

REFERENCE_PATH = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

Every [command](#commands) and every name of the [Python interface](#python). `dsc methods` lists
the methods' settings. This page is made from the code by `python -m docs.make_reference`."""
LEADING_NAMES = ["ImageClassifier", "load", "evaluate", "clean", "open_store", "InputError"]
# The methods that users call, or implement in a plug-in.
DOCUMENTED_METHODS = ["fit", "predict", "predict_proba", "unfamiliar", "save", "transform", "codes"]
DOCUMENTED_METHODS += ["predict_table", "predict_map", "estimate_counts"]
DOCUMENTED_METHODS += ["of", "learn", "encode", "__call__", "batch"]


def render_reference():
    return (
        "\n\n".join(
            [INTRODUCTION, "## Commands", *render_commands(), "## Python", *render_python_api()]
        )
        + "\n"
    )


def render_commands():
    commands = typer.main.get_command(app).commands
    row_counts = Counter(
        format_parameter_row(parameter)
        for command in commands.values()
        for parameter in command.params
    )
    shared = [text for text, count in row_counts.items() if count > 2 and text.startswith("| `--")]
    for name, command in commands.items():
        required_arguments = [
            format_usage(parameter)
            for parameter in command.params
            if parameter.required or is_argument(parameter)
        ]
        yield f"### dsc {name}"
        yield f"`{' '.join(['dsc', name, *required_arguments])}`: {command.help}"
        yield format_table(
            format_parameter_row(parameter)
            for parameter in command.params
            if format_parameter_row(parameter) not in shared
        )
        if shared_flags := [
            f"`{parameter.opts[0]}`"
            for parameter in command.params
            if format_parameter_row(parameter) in shared
        ]:
            yield wrap_text(f"[Shared options](#shared-options): {', '.join(shared_flags)}.")
    yield "### Shared options"
    yield format_table(shared)


def is_argument(parameter):
    return parameter.param_type_name == "argument"


def format_usage(parameter):
    if is_argument(parameter):
        return parameter.metavar
    return f"{parameter.opts[0]} {parameter.metavar or ''}".strip()


def format_parameter_row(parameter):
    cells = f"`{format_usage(parameter)}`", parameter.help
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def format_table(rows):
    return "\n".join(["| Argument | Meaning |", "|---|---|", *rows])


def render_python_api():
    names = LEADING_NAMES + [name for name in dsc.__all__ if name not in LEADING_NAMES]
    yield wrap_text(", ".join(f"[{name}](#{name.lower()})" for name in names))
    for name in names:
        api_object = getattr(dsc, name)
        yield f"### {name}"
        yield from render_docstring(f"dsc.{name}", api_object)
        for method in DOCUMENTED_METHODS if inspect.isclass(api_object) else ():
            member = getattr(api_object, method, None)
            if inspect.isroutine(member) and is_documented_dsc_function(member):
                yield from render_docstring(f"{name}.{method}", member)
        if api_object is dsc.evaluate:
            for attribute in ("table", "splits", "predictions"):
                yield wrap_text(
                    f"`Evaluation.{attribute}`: {inspect.getdoc(getattr(Evaluation, attribute))}"
                )


def is_documented_dsc_function(function):
    return getattr(function, "__module__", "").startswith("dsc.") and function.__doc__


def render_docstring(name, api_object):
    """Yield the signature and then the docstring, with numpydoc sections as Markdown lists."""
    if api_object is not dsc.InputError:
        parameters = [
            parameter.replace(annotation=parameter.empty)
            for parameter in inspect.signature(api_object).parameters.values()
            if parameter.name != "self"
        ]
        yield f"`{name}{inspect.Signature(parameters)}`".replace(repr(map), "map")
    summary, *sections = re.split(r"^(\w+)\n-{3,}\n", inspect.getdoc(api_object), flags=re.M)
    yield summary.strip()
    for heading, text in zip(sections[::2], sections[1::2], strict=True):
        yield f"{heading}:"
        yield "\n".join(map(format_list_item, re.split(r"\n+(?=\S)", text.strip())))


def format_list_item(entry):
    head, _, description = entry.partition("\n")
    names, _, type_text = head.partition(" : ")
    type_text = re.sub(r"(, )?default=.*", "", type_text)  # the signature shows it
    note = f" ({type_text})" if type_text and description else ""
    return wrap_text(
        f"- `{names}`{note}: {description or type_text}".removesuffix(": "), indent="  "
    )


def wrap_text(text, indent=""):
    normalized_text = " ".join(text.split())
    return textwrap.fill(normalized_text, 100, subsequent_indent=indent, break_on_hyphens=False)


if __name__ == "__main__":
    REFERENCE_PATH.write_text(render_reference(), encoding="utf-8")
