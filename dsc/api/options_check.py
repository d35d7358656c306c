"""Rejection of options that do not apply to a kind of model."""

from collections.abc import Iterable

from dsc.errors import InputError
from dsc.options import Options


def reject_options(options: Options, names: Iterable[str], reason: str) -> None:
    """Raise InputError if any of the fields `names` differs from its default.

    `reason` completes a sentence that starts with the flag: "does not apply to a classifier".
    """
    for name in names:
        if getattr(options, name) != type(options).model_fields[name].default:
            raise InputError(f"{options.get_display_name(name)} {reason.removesuffix('.')}.")
