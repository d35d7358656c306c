"""A method: features and a classifier, and the names that address their settings."""

import json
from collections.abc import Hashable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, is_dataclass, replace
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from dsc.classifiers.adaptive import AutoTunedRidge
from dsc.classifiers.svm import Svm
from dsc.errors import InputError
from dsc.features.coding.base import BaseCoder
from dsc.features.coding.pyramid import PyramidChannel
from dsc.features.descriptors.global_descriptors import ImageDescriptor
from dsc.features.descriptors.patches import PatchDescriptor
from dsc.methods.features import Described, Features, Pyramids, Residuals
from dsc.registry import (
    Estimator,
    get_class_version,
    get_constructor_parameters,
    iterate_components,
    resolve_saved_class,
)
from dsc.settings import Setting, get_declared_settings

# From "features", "classifier" or "repair", through fields, to a setting.
SettingPath = tuple[str, ...]

# The built-in coder's settings that only some of its penalties use.
CODER_SETTINGS = (
    "lam",
    "sigma",
    "ridge",
    "graph",
    "neighbours",
    "distance",
    "anchors",
    "links",
    "faint_ridge",
)


class ParameterBinding(NamedTuple):
    """A setting, its default, and its path in a method's component tree."""

    path: SettingPath
    setting: Setting
    default: Any

    @property
    def accepted_names(self) -> list[str]:
        """The alias, then the field name, each unqualified and then as `component.name`."""
        owner, name = self.path[-2:]
        names = dict.fromkeys([self.setting.alias or name, name])
        return [
            accepted_name
            for short_name in names
            for accepted_name in (short_name, f"{owner}.{short_name}")
        ]


@dataclass(frozen=True)
class LazyClassifier:
    """A built-in scikit-learn classifier, by saved name, to defer an import of about 1 second."""

    name: str
    parameters: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Method:
    """Features and a classifier, with their default settings. `Method.of` makes one from parts.

    Parameters
    ----------
    summary : str
        A line for `dsc methods`.
    features : dataclass
        One of those in `dsc.methods.features`.
    classifier : dataclass or estimator
        One of dsc's linear classifiers, or an unfitted one in scikit-learn's style.
    fixed : tuple of str
        Settings that users cannot change, qualified by component, as in "coder.sigma".
    """

    summary: str
    features: Features
    classifier: Any
    fixed: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for component_class in map(type, iterate_components([self.features, self.classifier])):
            if get_class_version(
                component_class
            ) is None and not component_class.__module__.startswith("dsc."):
                raise InputError(
                    f"Give {component_class.__name__} the class attribute `version = 1`, and "
                    "increment it whenever the output changes: stored results are keyed by it."
                )

    @classmethod
    def of(cls, *parts: Any, summary: str = "") -> Method:
        """Create a method from `parts`, with defaults for the other components.

        A patch descriptor or a coder replaces that of `scspm`. A global descriptor is paired with
        the default method's classifier, and a classifier alone with its features.

        Parameters
        ----------
        *parts : PatchDescriptor, ImageDescriptor, BaseCoder or a scikit-learn classifier
            At most one descriptor, one coder and one classifier, as instances or classes.
        summary : str
            A line for `dsc methods`; by default the parts' names.
        """
        parts = tuple(part() if isinstance(part, type) else part for part in parts)
        parts_by_role = {_get_component_role(part): part for part in parts}
        summary = summary or " + ".join(type(part).__name__ for part in parts)
        channel_parts = {
            role: parts_by_role[role] for role in ("descriptor", "coder") if role in parts_by_role
        }
        if len(parts_by_role) < len(parts) or (channel_parts and "whole" in parts_by_role):
            raise InputError(
                "A method has at most one descriptor, one coder and one classifier, and a "
                "descriptor of the whole image takes no coder."
            )
        if not channel_parts:
            features = (
                Described(parts_by_role["whole"]) if "whole" in parts_by_role else Residuals()
            )
            return cls(summary, features, parts_by_role.get("classifier", AutoTunedRidge()))
        fixed = ["features.descriptor"] if "descriptor" in parts_by_role else []
        if fixed or any(hasattr(part, "model") for part in parts):
            fixed += ["features.model", "features.layer"]
        if "coder" in parts_by_role:
            fixed.append("channel.rounds")
        else:
            fixed += [f"coder.{name}" for name in CODER_SETTINGS if name != "lam"]
        pyramids = Pyramids(PyramidChannel(**channel_parts), keep=("descriptors",))
        return cls(summary, pyramids, parts_by_role.get("classifier", Svm()), tuple(fixed))

    def build_components(self, repair: Any = None) -> dict[str, Any]:
        """Return the features, the classifier and `repair` by role, with default settings."""
        classifier = self.classifier
        if isinstance(classifier, LazyClassifier):
            classifier = resolve_saved_class(classifier.name)(**classifier.parameters)
        return {"features": self.features, "classifier": classifier, "repair": repair}

    def get_bindings(self, repair: Any = None) -> dict[str, ParameterBinding]:
        """Return the settings that users may change, by name."""
        return collect_bindings(self.build_components(repair), self.fixed)


def collect_bindings(
    components: Mapping[str, Any], fixed: tuple[str, ...] = ()
) -> dict[str, ParameterBinding]:
    """Return the settings by name, except `fixed`. A duplicate is named `component.name`."""
    bindings: dict[str, ParameterBinding] = {}
    for role, component in components.items():
        for binding in _iterate_bindings(component, (role,)):
            if ".".join(binding.path[-2:]) not in fixed:
                bindings[next(name for name in binding.accepted_names if name not in bindings)] = (
                    binding
                )
    return bindings


def replace_settings(component: Any, values: Mapping[SettingPath, Any]) -> Any:
    """Return a copy of `component` with `values` applied. Their paths are relative to it."""
    if not values:
        return component
    fields = {path[0]: value for path, value in values.items() if len(path) == 1}
    for name in {path[0] for path in values if len(path) > 1}:
        fields[name] = replace_settings(
            getattr(component, name), select_nested_values(name, values)
        )
    if is_dataclass(component):
        return replace(component, **fields)  # type: ignore[type-var]
    return type(component)(**component.get_params(deep=False) | fields)


def select_nested_values(name: str, values: Mapping[SettingPath, Any]) -> dict[SettingPath, Any]:
    """Return the `values` whose paths start with `name`, with that prefix removed."""
    return {path[1:]: value for path, value in values.items() if path[0] == name}


def _iterate_bindings(component: Any, path: SettingPath) -> Iterator[ParameterBinding]:
    parameters = get_constructor_parameters(component) or {}
    if is_dataclass(component):
        settings = get_declared_settings(type(component))
    else:  # an estimator checks its parameters itself, when it is fitted
        setting = Setting(_ANY_VALUE, f"a parameter of {type(component).__name__}")
        settings = {
            name: setting
            for name, default in parameters.items()
            if isinstance(default, _SCALAR_TYPES)
        }
    settings.pop("random_state", None)  # the job's seed sets it
    for name, value in parameters.items():
        if name in settings:
            yield ParameterBinding((*path, name), settings[name], value)
        elif is_dataclass(value):
            yield from _iterate_bindings(value, (*path, name))


def _parse_json_value(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        return None if value == "none" else json.loads(value)
    return value


_ANY_VALUE = Annotated[Any, BeforeValidator(_parse_json_value)]
_SCALAR_TYPES = bool | int | float | str | None


def _get_component_role(part: Any) -> str:
    roles = {"descriptor": PatchDescriptor, "whole": ImageDescriptor, "coder": BaseCoder}
    for role, base in roles.items():
        if isinstance(part, base):
            if not is_dataclass(part) or not isinstance(part, Hashable):
                raise InputError(f"{type(part).__name__} must be a @dataclass(frozen=True).")
            return role
    if isinstance(part, Estimator) and hasattr(part, "predict"):
        return "classifier"
    raise InputError(
        f"{part!r} is not a part: subclass dsc.PatchDescriptor, dsc.ImageDescriptor or "
        "dsc.BaseCoder, or give a scikit-learn classifier or a dsc.Method."
    )
