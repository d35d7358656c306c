import subprocess
import sys

import pytest

SCRIPT = """
import sys, dsc
classifier = dsc.ImageClassifier("llc")
assert classifier.get_params()["method"] == "llc" and not hasattr(classifier, "model_")
assert "sklearn" not in sys.modules
{first_use}
from sklearn.base import BaseEstimator, clone
assert isinstance(classifier, BaseEstimator) and clone(classifier).method == "llc"
assert hasattr(classifier, "set_fit_request")
"""


@pytest.mark.parametrize(
    "first_use",
    [
        "from sklearn.base import is_classifier; assert is_classifier(classifier)",
        "assert repr(classifier.set_params(seed=1)) == \"ImageClassifier(method='llc', seed=1)\"",
    ],
)
def test_classifier_inherits_from_scikit_learn_on_first_use(first_use):
    subprocess.run([sys.executable, "-c", SCRIPT.format(first_use=first_use)], check=True)
