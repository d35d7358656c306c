"""Look up a method by name, and register plug-ins as methods."""

import re
from collections import ChainMap
from functools import partial
from typing import Any

from dsc import registry
from dsc.errors import InputError, create_unknown_name_error
from dsc.methods.method import Method

DEFAULT_METHOD = "residual"

# Like a plug-in's entry point, each name refers to a `Method` that is imported on first use.
METHODS = registry.LazyObjects[Method](
    {
        "residual": "dsc.methods.presets:RESIDUAL",
        "pretrained": "dsc.methods.presets:PRETRAINED",
        "residual+pretrained": "dsc.methods.presets:RESIDUAL_AND_PRETRAINED",
        "dinov2": "dsc.methods.presets:DINOV2",
        "residual+dinov2": "dsc.methods.presets:RESIDUAL_AND_DINOV2",
        "aligned": "dsc.methods.presets:ALIGNED",
        "nllsc": "dsc.papers.nllsc_ci:NLLSC",
        "nllsc-ci": "dsc.papers.nllsc_ci:NLLSC_CI",
        "eh-nlsc": "dsc.papers.eh_nlsc:EH_NLSC",
        "bow": "dsc.papers.coding_baselines:BOW",
        "spm": "dsc.papers.coding_baselines:SPM",
        "scspm": "dsc.papers.coding_baselines:SCSPM",
        "rss": "dsc.papers.coding_baselines:RSS",
        "lscspm": "dsc.papers.coding_baselines:LSCSPM",
        "endl": "dsc.papers.coding_baselines:ENDL",
        "nensc": "dsc.papers.coding_baselines:NENSC",
        "lap-nmf-spm": "dsc.papers.coding_baselines:LAP_NMF_SPM",
        "llc": "dsc.papers.coding_baselines:LLC",
        "nn-llc": "dsc.papers.coding_baselines:NN_LLC",
        "lap-llc": "dsc.papers.coding_baselines:LAP_LLC",
        "hillc": "dsc.papers.coding_baselines:HILLC",
        "grr": "dsc.papers.sipb.methods:GRR",
        "lrpp": "dsc.papers.sipb.methods:LRPP",
        "pca": "dsc.papers.m_ksr.methods:PCA",
        "src": "dsc.papers.m_ksr.methods:SRC",
        "k-src": "dsc.papers.m_ksr.methods:K_SRC",
        "m-ksrc": "dsc.papers.m_ksr.methods:M_KSRC",
        "k-svd": "dsc.papers.m_ksr.methods:K_SVD",
        "ksr": "dsc.papers.m_ksr.methods:KSR",
        "m-ksr": "dsc.papers.m_ksr.methods:M_KSR",
    }
)
# These train on normal images, and have no classifier.
ANOMALY_METHODS = registry.LazyObjects[Method](
    {
        "anomaly": "dsc.methods.anomaly:ANOMALY",
        "anomaly+pretrained": "dsc.methods.pretrained_anomaly:ANOMALY_AND_PRETRAINED",
    }
)
_BUILT_IN_METHODS = ChainMap[str, Method](METHODS, ANOMALY_METHODS)  # type: ignore[arg-type]


def register(name: str, part: Any = None) -> Any:
    """Register a plug-in as a method, to be selected by name like the built-in ones.

    An installed package does the same with an entry point in the group `dsc.parts`.

    Parameters
    ----------
    name : str
        The method's name: lower-case letters, digits, and `-`, `_` or `+`.
    part : PatchDescriptor, ImageDescriptor, BaseCoder, scikit-learn classifier or Method
        An instance, or a class whose settings all have defaults. `Method.of` describes the
        defaults for the other components. If `part` is omitted, a class decorator is returned.

    Returns
    -------
    The part.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_+-]*", name):
        raise InputError(f"A method's name has lower-case letters, digits, -, _ and +: {name!r}.")
    if name in _BUILT_IN_METHODS:
        raise InputError(f"{name!r} is a built-in method. Choose another name.")
    if part is None:
        return partial(register, name)
    registry.add_plugin(name, _convert_to_method(part))
    return part


def list_method_names() -> list[str]:
    """Return the names of the built-in methods, then those of the plug-ins."""
    return list(dict.fromkeys([*METHODS, *ANOMALY_METHODS, *registry.list_plugin_names()]))


def resolve_method_name(requested_name: str | None) -> str:
    """Return the canonical name of a method, ignoring case. None selects the default."""
    name = DEFAULT_METHOD if requested_name is None else str(requested_name).strip().lower()
    if name not in _BUILT_IN_METHODS and registry.find_plugin(name) is None:
        raise create_unknown_name_error("method", str(requested_name), list_method_names())
    return name


def select_anomaly_methods(methods: Any) -> list[str]:
    """Return the names in a list or in comma-separated text, if all are anomaly methods."""
    names = methods.split(",") if isinstance(methods, str) else methods
    if not isinstance(names, list | tuple):
        return []
    names = list(dict.fromkeys(str(name).strip().lower() for name in names))
    return names if set(names) <= set(ANOMALY_METHODS) else []


def find_method(requested_name: str | None) -> Method:
    name = resolve_method_name(requested_name)
    return _BUILT_IN_METHODS.get(name) or _convert_to_method(registry.find_plugin(name))


def _convert_to_method(part: Any) -> Method:
    return part if isinstance(part, Method) else Method.of(part)
