import re
import runpy
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_settings_table_is_the_schemas():
    doc = runpy.run_path(str(ROOT / "scripts" / "settings_doc.py"))
    assert doc["DOC"].read_text() == doc["current"](), (
        "run .venv/bin/python scripts/settings_doc.py"
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_scripts_exist(page):
    text = page.read_text()
    for link in re.findall(r"\]\(([^):#]+)(?:#[^)]*)?\)", text):
        assert (page.parent / link).exists(), link
    for script in re.findall(r"(?<![\w/])scripts/[\w.-]*\w", text):
        assert (ROOT / script).exists(), script


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == []
