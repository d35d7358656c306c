"""The manual's examples run in document order, and its links resolve."""

import re
import shlex
from pathlib import Path

import pytest

from tests.helpers import run_dsc

ROOT = Path(__file__).parents[1]
PAGES = {name: (ROOT / name).read_text() for name in ("README.md", "docs/python.md")}
PAGES["commands"] = "```sh\ndsc demo --out digits\n```\n" + "".join(
    (ROOT / "docs" / f"{name}.md").read_text()
    for name in ("train", "evaluate", "clean", "commands")
)
_, *_RELEASED_EXAMPLES = re.split(
    "^## ", next(ROOT.glob("tests/*/released-examples.md")).read_text(), flags=re.M
)
PAGES |= {text.partition("\n")[0]: text for text in _RELEASED_EXAMPLES}


def find_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page], re.M | re.S)


def list_distinct_pages():
    """List one page per set of examples: a release's may equal the current manual's."""
    languages = ("sh", "python", "toml")
    pages = {repr([find_code_blocks(page, name) for name in languages]): page for page in PAGES}
    return list(pages.values())


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    """One cache for all pages, whose examples mostly code the same images."""
    return tmp_path_factory.mktemp("examples-cache")


@pytest.mark.parametrize("page", list_distinct_pages())
def test_examples_run(page, cache_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache_directory))
    lines = [
        shlex.split(line, True)
        for block in find_code_blocks(page, "sh")
        for line in block.splitlines()
    ]
    commands = [arguments[1:] for arguments in lines if arguments[:1] == ["dsc"]]
    for arguments in commands or [["demo", "--out", "digits"]]:
        run_dsc(*arguments)
    exec("\n".join(find_code_blocks(page, "python")), {})
    for config in find_code_blocks(page, "toml"):
        Path("config.toml").write_text(config)
        run_dsc(
            "evaluate",
            "digits/train",
            "--config",
            "config.toml",
            "--train-per-class",
            9,
            "--dry-run",
        )
    assert (tmp_path / "model" / "zarr.json").exists()


def test_links_resolve_to_pages_and_headings():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (page.parent / target).exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text(), re.M)
                slugs = [
                    re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
                    for heading in headings
                ]
                assert anchor in slugs, (page.name, anchor)
