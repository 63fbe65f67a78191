"""The manual's examples run, its links lead somewhere, and its generated tables are up to date."""

import re
import subprocess
import sys
from ast import PyCF_ALLOW_TOP_LEVEL_AWAIT
from pathlib import Path

import pytest

from scripts.update_docs import updated

ROOT = Path(__file__).parent.parent
MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]


def blocks(language):
    return [
        pytest.param(found[1], id=f"{page.name}-{number}")
        for page in PAGES
        for number, found in enumerate(
            re.finditer(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)
        )
    ]


@pytest.mark.parametrize("code", blocks("python"))
def test_an_example_runs(code, tmp_path):
    (tmp_path / "example.py").write_text(code)
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("code", blocks("py"))
def test_a_fragment_compiles_and_imports_what_exists(code):
    compile(code, "fragment", "exec", PyCF_ALLOW_TOP_LEVEL_AWAIT)
    exec("\n".join(re.findall(r"^from forebay\S* import [^(\n]+$", code, re.M)), {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists():
            broken.append(path)
        elif anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            if anchor not in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]:
                broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"({page.relative_to(ROOT)})" not in readme] == []


def test_generated_tables_are_up_to_date():
    stale = [page.name for page in MANUAL if updated(text := page.read_text()) != text]
    assert stale == [], "run `make docs`"


def test_the_source_names_only_pages_that_exist():
    files = [file for folder in ("src", "tests", "benchmarks") for file in (ROOT / folder).rglob("*.py")]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text())}
    assert [name for name in named if not (ROOT / name).exists()] == []
