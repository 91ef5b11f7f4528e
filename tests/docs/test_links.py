"""Every link between pages leads to a file, and to a heading in it; and the README lists every page."""

import re
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def anchors(page):
    """As GitHub makes them."""
    found = tokens(page)
    titles = [found[i + 1].content for i, token in enumerate(found) if token.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    targets = [token.attrs.get("href") or token.attrs.get("src") for token in inline]
    return [target for target in targets if target and "://" not in target]


def leads_somewhere(page, link):
    file, _, anchor = link.partition("#")
    target = page.parent / file if file else page
    return target.exists() and (not anchor or anchor in ANCHORS.get(target.resolve(), ()))


ANCHORS = {page.resolve(): anchors(page) for page in PAGES}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_link_is_broken(page):
    assert [link for link in links(page) if not leads_somewhere(page, link)] == []


def test_the_readme_lists_every_page():
    pages = {page.relative_to(ROOT).as_posix() for page in ROOT.glob("docs/**/*.md")}
    assert pages <= set(links(ROOT / "README.md"))


@pytest.mark.parametrize("page", ["docs/design.md", "CONTRIBUTING.md"])
def test_every_path_in_a_guide_to_the_code_exists(page):
    def exists(path):
        top, _, rest = path.partition("/")
        places = ROOT / path, ROOT / "service/stepstream" / path, ROOT / top / f"stepstream_{top}" / rest
        return any(place.exists() for place in places)

    prose = re.sub(r"\[.*?\]\(.*?\)", "", (ROOT / page).read_text())
    paths = re.findall(r"`([\w./-]+(?:/|\.py))`", prose)
    assert paths and [path for path in paths if not exists(path)] == []
