"""Every link of the manual leads somewhere, and the index leads to every page."""

import re

import pytest

from tests.support import ROOT

INDEX = ROOT / "docs/README.md"
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("datasets/**/README.md")])


def prose(page):
    return re.sub(r"(?s)```.*?```", "", page.read_text())


def links(page):
    """The file and the heading of each link within the project."""
    for target in re.findall(r"\]\(([^)\s:]+)\)", prose(page)):
        name, _, heading = target.partition("#")
        yield (page.parent / name if name else page).resolve(), heading


def headings(page):
    titles = re.findall(r"(?m)^#+ (.*)", prose(page))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, heading in links(page):
        assert path.exists()
        assert not heading or heading in headings(path), f"{path} has no heading {heading}"


def test_the_index_lists_every_page():
    pages = {page.resolve() for page in ROOT.glob("docs/**/*.md") if page != INDEX}
    assert not pages - {path for path, _ in links(INDEX)}


def test_the_pages_that_code_and_examples_name_exist():
    for pattern in ("nntrainer_cli/**/*.py", "configs/**/*.ini", "benchmarks/**/*.py", "tools/*.py"):
        for file in ROOT.glob(pattern):
            for name in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text()):
                assert (ROOT / name).exists(), f"{file} names {name}"
