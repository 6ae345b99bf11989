"""Reading a compose file's one service."""

import pytest

from governor import SANDBOX_WORKSPACE, SandboxPolicyError
from governor.adapters._containers import from_compose


def container(**service):
    return from_compose({"services": {"main": service}}, "/task/compose.yaml", {"A": "a", "EMPTY": ""})


@pytest.mark.parametrize(
    ("text", "value"),
    [
        *[("$A ${A} $$A $NONE.", "a a $A ."), ("${A:?need}", "a"), ("${EMPTY?need}", ""), ("${NONE:-${A}}", "a")],
        *[("${A:+on}", "on"), ("${EMPTY:+on}", ""), ("${EMPTY+on}", "on"), ("${NONE+on}", "")],
        *[("${EMPTY:-x}", "x"), ("${EMPTY-x}", ""), ("${NONE-x}", "x"), ("${A:-x}", "a")],
    ],
)
def test_variables_are_filled_in_as_by_compose(text, value):
    assert container(environment={"X": text}).env == {"X": value}


@pytest.mark.parametrize(
    ("text", "said"), [("${EMPTY:?why}", "needs the variable EMPTY.*why"), ("${A%b}", "can't read")]
)
def test_a_variable_that_cannot_be_filled_in_is_named(text, said):
    with pytest.raises(SandboxPolicyError, match=said):
        container(environment={"X": text})


def test_a_folder_at_two_places_is_refused():
    with pytest.raises(SandboxPolicyError, match="/task/data at two places"):
        container(image="any", volumes=["./data:/a:ro", "./data:/b"]).policy_over(SANDBOX_WORKSPACE)
