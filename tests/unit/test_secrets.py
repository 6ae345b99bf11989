"""The policy's `env` and `secrets`, and the swapping of a value that comes in parts."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from governor import SANDBOX_DEFAULT, SANDBOX_WORKSPACE, SandboxPolicyError, run_sandboxed, wrap_with_bubblewrap
from governor._policy.masking import Swaps, forms

TEXTS = st.text("abc", max_size=12).map(str.encode)


@settings(derandomize=True, max_examples=300, database=None, deadline=None)
@given(st.sets(TEXTS.filter(bool), min_size=1, max_size=3), st.lists(TEXTS))
def test_a_reply_in_any_parts_is_cleaned_as_the_whole_would_be(values, parts):
    swaps, clean, held = Swaps({value: b"<%d>" % len(value) for value in values}), b"", b""
    for part in parts:
        passed, held = swaps.of_part(held + part)
        assert not held or any(value.startswith(held) for value in values)
        clean += passed
    assert clean + swaps.of_whole(held) == swaps.of_whole(b"".join(parts))
    assert not any(value in clean for value in values)


@pytest.mark.parametrize(
    "form",
    [
        *(b"key/A%2Bb%3D", b"key%2FA%2Bb%3D", b"key%2fA%2bb%3d"),
        *(rb"key\/A+b=", rb"key/A+b\u003d", rb"key/A\u002Bb="),
    ],
)
def test_a_value_is_found_as_common_libraries_escape_it(form):
    assert form in forms(b"key/A+b=")


def test_a_policy_holds_pairs_and_stays_hashable():
    policy = SANDBOX_WORKSPACE.replace(secrets=[("A", "a.test"), ("A", ["*.b.test"])], env={"CI": "hush"})
    assert (policy.secrets, policy.env) == ((("A", ("a.test", "*.b.test")),), (("CI", "hush"),))
    assert hash(policy) == hash(policy.replace()) and "hush" not in repr(policy)


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        *(({"secrets": {"A": [host]}}, "anyone's host") for host in ("*", "*.com", "*.COM:8443", "*.co.uk")),
        ({"secrets": {"A": ["a.test:80"]}}, "only over HTTPS"),
        ({"secrets": {"A": ["https://a.test/v1"]}}, "Write 'a.test'"),
        ({"secrets": {"A": []}}, "needs a list of hosts"),
        ({"secrets": ["A"]}, "must map names"),
        ({"secrets": {"sk-hush": ["a.test"]}}, "names of variables"),
        ({"secrets": {"A": "sk-hush-0123456789abcdefgh"}}, "takes hosts"),
        ({"secrets": {"A": ["a.test"]}, "deny_network": False}, "deny_network=True"),
        ({"secrets": {"A": ["a.test"]}, "env": {"A": "hush"}}, "in both"),
        ({"env": {"A": 1}}, "must be text"),
        ({"env": ["A=hush"]}, "must map names"),
        ({"env": {"A=hush": ""}}, "no variable can have"),
    ],
)
def test_a_mistake_is_named_and_no_value_is_repeated(fields, said):
    with pytest.raises(SandboxPolicyError, match=said) as raised:
        SANDBOX_WORKSPACE.replace(**fields)
    assert "hush" not in str(raised.value)


def test_what_cannot_keep_a_secret_raises_at_the_start(monkeypatch):
    policy = SANDBOX_WORKSPACE.replace(secrets={"NO_SUCH_KEY": ["a.test"]})
    with pytest.raises(SandboxPolicyError, match="NO_SUCH_KEY is not set"):
        run_sandboxed(["true"], policy)
    monkeypatch.setenv("NO_SUCH_KEY", "EMPTY")
    with pytest.raises(SandboxPolicyError, match="under 8 bytes"):
        run_sandboxed(["true"], policy)
    monkeypatch.setenv("NO_SUCH_KEY", "a-long-value")
    with pytest.raises(SandboxPolicyError, match="secrets"):
        wrap_with_bubblewrap(["true"], policy)
    with pytest.raises(Exception, match="secrets needs bubblewrap"):
        run_sandboxed(["true"], policy.replace(use_bubblewrap=False))


def test_a_calls_variables_win_over_the_policys():
    policy, argv = SANDBOX_DEFAULT.replace(env={"A": "policy", "B": "policy"}), ["/bin/sh", "-c", "echo $A $B"]
    assert run_sandboxed(argv, policy).stdout == b"policy policy\n"
    assert run_sandboxed(argv, policy, extra_env={"A": "call"}).stdout == b"call policy\n"
    assert run_sandboxed(argv, policy, env={"B": "call"}).stdout == b"policy call\n"
