"""The manual's code runs, its links lead somewhere, and its reference is current."""

import inspect
import re
import runpy
from collections import Counter
from pathlib import Path

import pytest

import bmxjax as bmx

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def python_blocks(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), flags=re.DOTALL)


@pytest.mark.parametrize("page", [*filter(python_blocks, PAGES)], ids=lambda page: page.name)
@pytest.mark.slow
def test_python_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # Some pages write files.
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    exec("\n".join(python_blocks(page)), {})


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def links(page):
    targets = re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page))
    parts = (target.partition("#") for target in targets)
    return [((page.parent / path).resolve() if path else page, anchor) for path, _, anchor in parts]


def anchors(page):
    """Return the names that GitHub gives to the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.MULTILINE)
    slugs = Counter(re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings)
    return {*slugs, *(f"{slug}-{i}" for slug, count in slugs.items() for i in range(1, count))}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    for path, anchor in links(page):
        assert path.exists()
        assert not anchor or anchor in anchors(path)


def test_the_readme_leads_to_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "scripts" / "api_reference.py"))
    written = script["PAGE"].read_text(encoding="utf-8")
    assert written == script["reference"](), "Run python scripts/api_reference.py."


def test_the_api_reference_describes_every_public_name():
    text, names = prose(ROOT / "docs" / "api.md"), list(bmx.__all__)
    for name in bmx.__all__:
        if inspect.ismodule(module := getattr(bmx, name)):
            names += [f"{name}.{member}" for member in module.__all__]
    # Each heading, and each member in bold, must be followed by some words.
    assert not set(names) - set(re.findall(r"^#+ (\S+)\n+[^#*\n]", text, flags=re.MULTILINE))
    assert not re.findall(r"^(\*\*`.*)\n+[#*]", text, flags=re.MULTILINE)
