"""The docs point at things that exist, and their example is the tested one."""

import re

import pytest

from conftest import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SOURCE_FOLDERS = "src", "tests", "bench", "scripts", "cmake", "python", "docs"

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_relative_links_lead_to_a_file_and_a_heading(page):
    def leads_somewhere(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors_of(target))

    links = re.findall(r"\]\((?!\w+:)([^)]+)\)", prose_of(page))
    assert [link for link in links if not leads_somewhere(link)] == []


@pytest.fixture(scope="module")
def known():
    return [path.as_posix() for top in SOURCE_FOLDERS for path in (ROOT / top).rglob("*")]


@each_page
def test_quoted_source_paths_exist(page, known):
    quoted = [
        word
        for word in re.findall(r"`([\w./-]+)`", prose_of(page))
        if word.endswith((".h", ".cpp", ".cu", ".cuh"))
        or ("/" in word.rstrip("/") and word.split("/")[0] in SOURCE_FOLDERS)
    ]
    # A table may give its folder once and then only names, so any tail of a path counts.
    tails = {f"/{word.rstrip('/')}" for word in quoted}
    assert [tail for tail in tails if not any(path.endswith(tail) for path in known)] == []


def test_the_example_idea_is_one_of_the_tested_ones():
    page = (ROOT / "docs" / "architecture.md").read_text()
    (example,) = re.findall(r"^struct \w+ : Decoder {.*?^};", page, re.MULTILINE | re.DOTALL)
    assert example in (ROOT / "tests" / "engine" / "ideas.h").read_text()
