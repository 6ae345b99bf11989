"""Tests go through public names, and take what else they need from support/insides.py."""

import ast
import re

import pytest
from support import insides
from support.host import CHECKOUT

TESTS = CHECKOUT / "tests"
# Like those in tests/unit, each of these tests the rules of the private module that it imports.
TESTS_OF_A_RULE = {
    "behaviour/test_pool_queue.py",
    "network/test_carried_addresses.py",
    "service/test_counting.py",
    "service/test_history.py",
    "service/test_tables.py",
}
# The text is searched, and not the syntax tree, because the scripts of callers are strings.
PRIVATE_NAME = re.compile(
    r"""
    \bgovernor(\.\w+)*\._[a-z]
    | \bfrom\ governor[\w.]*\ import\ (\([^)]*|[\w, ]*)\b_[a-z]
    | \b(from|import)\ governor\.cli\.
    | \bfrom\ governor\.cli\ import\ (?!(COMMANDS,\ )?main$)
    """,
    re.VERBOSE | re.MULTILINE,
)


def test_only_the_tests_of_a_rule_name_a_private_module():
    paths = [path for path in TESTS.rglob("*.py") if path.parent != TESTS / "unit"]
    found = {str(path.relative_to(TESTS)) for path in paths if PRIVATE_NAME.search(path.read_text())}
    assert found == {"support/insides.py", *TESTS_OF_A_RULE}


@pytest.mark.parametrize(
    ("code", "is_private"),
    [
        ("import governor._sweep", True),
        ("from governor.adapters._boxes import Boxes", True),
        ("from governor import Pool, _sweep", True),
        ("from governor import (\n    Pool,\n    _sweep,\n)", True),
        ("from governor.cli import tables", True),
        ("from governor.cli.ps import rows", True),
        ("from governor.cli import main", False),
        ("from governor import run_sandboxed\nfor _each in []: pass", False),
    ],
)
def test_each_way_to_name_one_is_found(code, is_private):
    assert bool(PRIVATE_NAME.search(code)) == is_private


def test_all_that_insides_imports_exists():
    """Some of these are used only in a guest, where a move would otherwise show much later."""
    source = (TESTS / "support/insides.py").read_text()
    imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
    for line in (*map(ast.unparse, imports), *map(insides.import_line, insides.NAMES)):
        exec(line, {})
    __import__(insides.TEMPLATE_MODULE)
