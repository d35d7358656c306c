"""The pipeline configuration: a method's validated settings, and the components built from them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Protocol, runtime_checkable

from dsc.classifiers.linear import ClassifierHead, LinearHead
from dsc.errors import InputError, create_unknown_name_error
from dsc.methods.catalog import ANOMALY_METHODS, find_method, resolve_method_name
from dsc.methods.method import ParameterBinding, SettingPath, replace_settings, select_nested_values
from dsc.model.extractor import FeatureSpec
from dsc.settings import validate_component
lazy from dsc.label_noise.repairs import REPAIRS, Repairer

Classifier = LinearHead | Any  # or else an unfitted scikit-learn classifier


@runtime_checkable
class SizeLimited(Protocol):
    def check_size(self, samples: int, features: int) -> None:
        """Raise `InputError` if the training set is too large for the classifier."""


@dataclass(frozen=True)
class NoRepair:
    """The null object for label repair."""

    name: ClassVar[str] = "none"

    def __bool__(self) -> Literal[False]:
        return False


@dataclass(frozen=True)
class PipelineConfig:
    """A method and a label repair, with all settings resolved and validated."""

    method: str
    settings: Mapping[str, Any]  # including defaults
    features: FeatureSpec
    classifier: Classifier
    repair: Repairer | NoRepair

    @classmethod
    def from_settings(
        cls,
        method: str | None = None,
        settings: Mapping[str, Any] | None = None,
        repair: str | None = None,
    ) -> PipelineConfig:
        """Apply `settings` to the defaults of `method`. Values may be command-line text."""
        method, repairer = resolve_method_name(method), _create_repairer(repair)
        if method in ANOMALY_METHODS:
            raise InputError(
                f"The method {method} is not a classifier. Use it with `dsc train`, with "
                "`dsc evaluate` apart from classifiers, or as dsc.AnomalyDetector."
            )
        definition = find_method(method)
        values, overrides = parse_settings(method, definition.get_bindings(repairer), settings)
        components = [
            replace_settings(component, select_nested_values(role, overrides))
            for role, component in definition.build_components(repairer).items()
        ]
        features, classifier, repairer = components
        validate_component(components)
        spec = features.build_spec()
        validate_component(spec)
        return cls(method, values, spec, classifier, repairer)

    def check_size(self, training_image_count: int) -> None:
        if isinstance(self.classifier, SizeLimited):
            self.classifier.check_size(training_image_count, self.features.length)

    @property
    def classifier_interface(self) -> ClassifierHead:
        """The classifier's interface to the pipeline."""
        return self.classifier if isinstance(self.classifier, ClassifierHead) else ClassifierHead()

    @property
    def kernel(self) -> Literal["linear", "intersection"]:
        return self.classifier_interface.kernel

    @property
    def retained_arrays(self) -> tuple[str, ...]:
        return self.settings.get("keep", ())


def parse_settings(
    method: str, bindings: Mapping[str, ParameterBinding], settings: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[SettingPath, Any]]:
    """Return the value of every setting by name, and the values of `settings` by path."""
    values = {name: binding.default for name, binding in bindings.items()}
    overrides = {}
    for requested_name, value in (settings or {}).items():
        name = resolve_setting_name(requested_name, bindings, method)
        path, setting, _ = bindings[name]
        overrides[path] = parsed = setting.parse(name, value)
        values[name] = setting.none_keyword if parsed is None else parsed
    return values, overrides


def resolve_repair_name(requested_name: str | None) -> str:
    """Return the canonical name of a label repair, ignoring case."""
    return _create_repairer(requested_name).name


def get_method_bindings(method: str, repair: str = "none") -> dict[str, ParameterBinding]:
    """Return the settings of `method` and `repair`, by name."""
    return find_method(method).get_bindings(_create_repairer(repair))


def find_setting_name(
    requested_name: str, bindings: Mapping[str, ParameterBinding | None]
) -> str | None:
    """Return the key in `bindings` for any accepted name of a setting, ignoring case, or None."""
    candidates = [(name, name) for name in bindings]
    candidates += [
        (candidate, name)
        for name, binding in bindings.items()
        if binding
        for candidate in binding.accepted_names
    ]
    return next(
        (
            name
            for candidate, name in candidates
            if _normalize_name(candidate) == _normalize_name(requested_name)
        ),
        None,
    )


def resolve_setting_name(
    requested_name: str, bindings: Mapping[str, ParameterBinding | None], owner: str
) -> str:
    """Call `find_setting_name`, and raise an error that names `owner` if there is no match."""
    if name := find_setting_name(requested_name, bindings):
        return name
    raise create_unknown_name_error(f"setting of {owner}:", str(requested_name), bindings)


def _normalize_name(name: Any) -> str:
    return str(name).strip().lower().replace("_", "-")


def _create_repairer(requested_name: str | None) -> Repairer | NoRepair:
    name = NoRepair.name if requested_name is None else str(requested_name).strip().lower()
    if name == NoRepair.name:
        return NoRepair()
    if name not in REPAIRS:
        raise create_unknown_name_error("repair", str(requested_name), [NoRepair.name, *REPAIRS])
    return REPAIRS[name]()
