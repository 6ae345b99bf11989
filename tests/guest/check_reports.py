"""Fail unless each JUnit report named exists, holds tests, and shows that all ran and ended as expected."""

import sys
from xml.etree import ElementTree


def faults(path):
    try:
        cases = list(ElementTree.parse(path).iter("testcase"))
    except (OSError, ElementTree.ParseError) as error:
        return [f"the tests did not run ({error})"]
    if not cases:
        return ["no test ran"]
    bad = ("skipped", "failure", "error")
    return [
        f"{case.get('name')}: {child.tag}"
        for case in cases
        for child in case
        if child.tag in bad and child.get("type") != "pytest.xfail"
    ]


if __name__ == "__main__":
    sys.exit("\n".join(f"{path}: {fault}" for path in sys.argv[1:] for fault in faults(path)) or None)
