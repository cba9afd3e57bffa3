import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MANUAL = sorted((ROOT / "docs").glob("*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]


def anchors(text):
    """The anchors that GitHub gives to a page's headings."""
    prose = re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    broken = []
    for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target.read_text())):
            broken.append(link)
    return broken


def test_the_settings_table_is_the_schemas():
    doc = runpy.run_path(str(ROOT / "scripts/checks/settings_doc.py"))
    assert doc["DOC"].read_text() == doc["current"](), "run scripts/settings-doc"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    assert broken_links(page) == []
    for script in re.findall(r"(?<![\w/])scripts/[\w.-]*\w", page.read_text()):
        assert (ROOT / script).exists(), script


def test_a_missing_page_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## 2. Run `it`, twice\n```sh\n# comment\n```\n"
        "[a](#2-run-it-twice) [b](page.md#comment) [c](#gone) [d](gone.md) [e](https://x.org/#y)\n"
    )
    assert broken_links(page) == ["page.md#comment", "#gone", "gone.md"]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text()
    assert [page.name for page in MANUAL if f"docs/{page.name}" not in readme] == []


def test_the_pages_that_the_code_cites_exist():
    folders = ["cli", "configs", "launch", "report", "run", "scripts", "slurm", "train"]
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    sources = "".join(path.read_text(errors="ignore") for path in files if path.suffix != ".pyc")
    cited = set(re.findall(r"docs/([a-z-]+\.md)", sources))
    assert cited
    assert cited <= {page.name for page in MANUAL}


def test_each_class_in_the_map_is_in_the_file_that_it_links_to():
    page = ROOT / "docs" / "architecture.md"
    links = re.findall(r"\[`([A-Z]\w+)`\]\((\S+\.py)\)", page.read_text())
    assert links
    for name, path in links:
        assert re.search(rf"^class {name}\b", (page.parent / path).read_text(), re.MULTILINE), name
