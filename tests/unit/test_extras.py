"""A plain install has no framework, and says which extra is missing."""

import sys
import tomllib

import pytest
from support.callers import call
from support.host import CHECKOUT

EXTRAS = {
    "inspect": "inspect_ai",
    "pydantic-ai": "pydantic_ai",
    "deepagents": "deepagents",
    "mini-swe-agent": "minisweagent",
    "mcp": "mcp",
}
HIDE = f"import sys; sys.modules.update(dict.fromkeys({list(EXTRAS.values())}))"


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_is_named(extra):
    use = "from governor.cli import main; sys.exit(main(['mcp']))" if extra == "mcp" else "import governor.adapters.{}"
    done = call([sys.executable, "-c", f"{HIDE}; {use.format(EXTRAS[extra])}"])
    assert done.returncode == 1
    assert f"pip install '.[{extra}]'" in done.stderr.splitlines()[-1]
    assert extra in tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def test_the_library_and_the_help_need_no_framework():
    code = "from governor import *; import governor.adapters; from governor.cli import main; main(['mcp', '--help'])"
    done = call([sys.executable, "-c", f"{HIDE}; {code}"])
    assert done.returncode == 0 and "--rw" in done.stdout, done.stderr
