"""The manual's Python examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys

import pytest
from support.host import CHECKOUT
from support.manual import blocks

PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]

EXAMPLES = [
    pytest.param(code, id=f"{page.name}-{number}")
    for page in PAGES
    if page.name != "frameworks.md"  # tests/frameworks/test_manual.py runs those.
    for number, code in enumerate(blocks(page, "python"))
    if "from governor import" in code
]


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_runs(code, tmp_path):
    config = tmp_path / "config.toml"
    config.write_text(blocks(CHECKOUT / "docs/config.md", "toml")[0])
    env = os.environ | {"GOVERNOR_CONFIG": str(config)}
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
