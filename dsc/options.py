"""The base class of option models, and the declaration of an option.

An option is one field of a model. Its command-line flag, Python keyword and config-file key
are all derived from that field:

    folds: int | None = define_option("K", "Cross-validate on K folds.")
"""

import os
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic.fields import FieldInfo

from dsc.errors import InputError, create_unknown_name_error


@dataclass(frozen=True, kw_only=True)
class Option:
    """Field metadata that exposes the field on the command line and in config files."""

    metavar: str  # empty for a boolean flag
    help: str
    name: str = ""  # the flag without dashes, and the config key; by default, the field's name
    has_flag: bool = True
    is_positional: bool = False
    is_repeatable: bool = False
    is_required: bool = False  # on the command line, although Python callers may omit it
    needs_labels: bool = False  # only commands that read labels have the flag
    in_config: bool = True  # ignored for boolean flags and positional arguments
    is_path: bool = False  # in a config file, relative to that file's directory
    is_input: bool = False  # names files that an output must not replace
    is_output: bool = False  # `metavar` ends in the file's extension, or names a directory
    is_reproduced: bool = True  # included in the command that a report shows


def define_option(
    metavar: str,
    help: str,
    default: Any = None,
    *,
    bounds: tuple[float | None, float | None] = (None, None),
    **attributes: Any,
) -> Any:
    """Return a pydantic field with `Option` metadata, which takes `attributes`.

    A `default` of `...` makes the field required. `bounds` are inclusive.
    """
    field = Field(default, description=help, ge=bounds[0], le=bounds[1])
    field.metadata.append(Option(metavar=metavar, help=help, **attributes))
    return field


def _convert_path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _convert_to_text(value: Any) -> Any:
    return str(value) if isinstance(value, int) else _convert_path(value)


PathText = Annotated[str, BeforeValidator(_convert_path)]
Text = Annotated[str, BeforeValidator(_convert_to_text)]  # also accepts a path or an integer


class Options(BaseModel):
    """Validated, immutable options. None means "not given", and invalid values raise InputError."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    def __init__(self, /, **values: Any) -> None:
        try:
            super().__init__(**values)
        except ValidationError as error:
            detail = error.errors()[0]
            if isinstance(cause := detail.get("ctx", {}).get("error"), InputError):
                raise cause from None
            name = self.get_display_name(str(detail["loc"][0]))
            if detail["type"] == "missing":
                raise InputError(f"{name} is required.") from None
            raise InputError(f"{name} is {detail['input']!r}. {detail['msg']}.") from None

    @classmethod
    def get_ordered_fields(cls) -> dict[str, FieldInfo]:
        """Return the fields in the order of `--help`: a class's own before those it inherits."""
        fields = cls.model_fields
        models = [base for base in cls.__mro__ if issubclass(base, Options)]
        names = [name for model in models for name in model.__annotations__]
        return {name: fields[name] for name in names if name in fields}

    @classmethod
    def get_options(cls) -> dict[str, Option]:
        """Return the `Option` of each field that has one, with its `name` filled in."""
        return {
            name: replace(item, name=item.name or name.replace("_", "-"))
            for name, field in cls.get_ordered_fields().items()
            for item in field.metadata
            if isinstance(item, Option)
        }

    @classmethod
    def get_display_name(cls, field_name: str) -> str:
        """Return a field's flag, such as "--store-limit", or else its metavar or its keyword."""
        if (option := cls.get_options().get(field_name)) is None:
            return field_name
        return option.metavar.strip("[].") if option.is_positional else f"--{option.name}"

    @classmethod
    def resolve_values(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return the values that are not None, unconverted. Reject unknown names and empty text."""
        provided = {name: value for name, value in values.items() if value is not None}
        for name, value in provided.items():
            if name not in cls.model_fields:
                raise create_unknown_name_error("option", name, cls.model_fields)
            if isinstance(value, str) and (not value or "\0" in value):
                reason = "holds a NUL character" if value else "is empty"
                raise InputError(f"The value given for {cls.get_display_name(name)} {reason}.")
        return provided

    def convert_to[Model: Options](self, model: type[Model], /, **changes: Any) -> Model:
        """Copy the fields that `model` shares, and apply `changes`, without validating again."""
        return model.model_construct(**dict(self) | changes)

    @model_validator(mode="before")
    @classmethod
    def _resolve_input(cls, values: dict[str, Any]) -> dict[str, Any]:
        return cls.resolve_values(values)
