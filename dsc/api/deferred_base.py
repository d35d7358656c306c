"""A base class that defers the import of scikit-learn, which takes longer than a small job."""

import inspect
import sys
from typing import Any

lazy from sklearn import base
lazy from sklearn.utils import validation


class DeferredClassifier:
    """A placeholder for scikit-learn's `ClassifierMixin` and `BaseEstimator` as base classes.

    They replace it in every subclass when one is defined after scikit-learn was imported, or
    when an instance needs one of their attributes.
    """

    def __init_subclass__(cls) -> None:
        if "sklearn.base" in sys.modules:
            _replace_placeholder()

    def __getattr__(self, name: str) -> Any:
        if not name.startswith(("__sklearn", "_repr_", "get_metadata", "set_")):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        _replace_placeholder()
        return getattr(self, name)

    def __repr__(self) -> str:
        _replace_placeholder()
        return repr(self)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the constructor's parameters, none of which is an estimator."""
        return {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}

    def set_params(self, **params: Any) -> Any:
        """Set parameters, as in scikit-learn."""
        _replace_placeholder()
        return base.BaseEstimator.set_params(self, **params)


def _replace_placeholder() -> None:
    for cls in DeferredClassifier.__subclasses__():
        cls.__bases__ = base.ClassifierMixin, base.BaseEstimator
        cls.__init_subclass__()  # generates the methods of metadata routing


def check_is_fitted(estimator: Any) -> None:
    """Raise scikit-learn's `NotFittedError` if `estimator` has no `model_`."""
    if "model_" not in vars(estimator):
        validation.check_is_fitted(estimator)
