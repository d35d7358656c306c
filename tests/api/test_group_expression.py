"""Matching `group` against paths terminates, and accepts the syntax of `re`."""

import re

import pytest

from dsc.api import inputs
from dsc.datasets import path_groups
from dsc.errors import InputError

PATHS = [f"/data/{'x' * 60}/{name}_patient/{index}.png" for index, name in enumerate("aabbéé")]


def find_groups(expression):
    manifest = inputs.list_images(PATHS, ["cat", "dog"] * 3, group=expression)
    return [record.group for record in manifest.records]


def test_nested_repetition_finds_groups():
    assert find_groups(r"(\w+_?)+_patient") == list("aabbéé")


@pytest.mark.parametrize(
    "expression",
    [r"(?<=/)\w(?=_)", r"(?i)(?P<id>\w)_PATIENT", r"(\w)_patien(t)(?!\2)", r"(\d++)\.png\z"],
)
def test_expression_matches_as_in_re(expression):
    matches = [re.search(expression, path) for path in PATHS]
    assert find_groups(expression) == [match[min(match.re.groups, 1)] for match in matches]


def test_exponential_backtracking_times_out(monkeypatch):
    monkeypatch.setattr(path_groups, "GROUP_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(InputError, match="timed out"):
        find_groups(r"(x|xx)+$")
