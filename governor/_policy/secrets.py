"""A policy's `env` and `secrets`, and the stand-in that an agent holds in place of a secret's value."""

from __future__ import annotations

import re
from typing import Any

from governor._policy.hosts import checked_hosts, split_port
from governor._text.names import quoted
from governor.errors import SandboxPolicyError

Secrets = tuple[tuple[str, tuple[str, ...]], ...]  # Each variable's name, and the hosts that may be sent its value.
Values = list[tuple[str, bytes]]  # A name may come several times, and then its last value is the current one.

_MOST_SECRETS = 100
_MOST_EARLIER_VALUES = 4
MOST_VALUE_BYTES = 16 << 10
LEAST_VALUE_BYTES = 8  # A shorter value would be found by chance, and replaced, in ordinary text.
_NAME = r"[A-Za-z_][A-Za-z0-9_]{0,99}"
_WHOLE_DOMAIN = r"\*(\.[^.]+|\.(ac|co|com|edu|gov|net|org)\.[a-z]{2})?\.?"
# Providers publish these, so they tell nothing of a key. Some clients check for one, or choose a header by it.
KNOWN_PREFIXES = (
    *(b"sk-", b"sk-proj-", b"sk-svcacct-", b"sk-admin-", b"sk-or-", b"sk-or-v1-"),
    *(b"sk-ant-", b"sk-ant-api03-", b"sk-ant-oat01-", b"sk-ant-admin01-"),
    *(b"AIza", b"ya29.", b"xai-", b"gsk_", b"pplx-", b"nvapi-", b"csk-", b"fw_", b"r8_", b"hf_", b"tvly-"),
    *(b"ghp_", b"gho_", b"ghu_", b"ghs_", b"github_pat_", b"glpat-", b"npm_", b"pypi-"),
    *(b"xoxb-", b"xoxp-", b"xapp-", b"sk_live_", b"sk_test_", b"rk_live_", b"rk_test_", b"SG."),
)


def known_prefix(value: bytes) -> bytes:
    return max(filter(value.startswith, KNOWN_PREFIXES), key=len, default=b"")


def stand_in(name: str, value: bytes = b"") -> bytes:
    """It is the same in every sandbox, so a file that holds it still works in a fork or from a snapshot."""
    return b"%sstand-in-for-%s-kept-by-governor" % (known_prefix(value), name.encode())


def with_value(values: Values, name: str, value: bytes) -> Values:
    """A few of that name's earlier values are kept, since they may be valid still, and a reply may repeat them."""
    earlier = [pair for pair in values if pair[0] == name and pair[1] != value][-_MOST_EARLIER_VALUES:]
    return [*(pair for pair in values if pair[0] != name), *earlier, (name, value)]


def checked_value(name: str, value: bytes) -> bytes:
    """No error repeats the value."""
    if not value:
        fault = "is empty"
    elif len(value) > MOST_VALUE_BYTES:
        fault = f"is over {MOST_VALUE_BYTES >> 10} KiB"
    elif re.search(rb"[\0-\x1f\x7f]", value):
        fault = "holds a line break or another control character"
    elif value != value.strip():
        fault = "starts or ends with a space"
    elif len(value) < LEAST_VALUE_BYTES:
        raise SandboxPolicyError(
            f"The secret {name} has under {LEAST_VALUE_BYTES} bytes, too few to tell it from other text in a reply. "
            "If it is only a placeholder, give it in env (--env) and its hosts in allow_hosts."
        )
    else:
        return value
    raise SandboxPolicyError(f"The secret {name} {fault}, so it can't go in a header. Set it to the key alone.")


def checked_secrets(given: Any) -> Secrets:
    secrets: dict[str, tuple[str, ...]] = {}
    for name, hosts in _pairs("secrets", given, '{"API_KEY": ["api.example.com"]}'):
        if not isinstance(name, str) or not re.fullmatch(_NAME, name):  # It may be the key itself, so it isn't shown.
            raise SandboxPolicyError("secrets takes the names of variables, such as API_KEY, and not their values.")
        hosts = [hosts] if isinstance(hosts, str) else hosts
        if not isinstance(hosts, (list, tuple, set, frozenset)) or not hosts:
            raise SandboxPolicyError(f'The secret {name} needs a list of hosts, such as ["api.example.com"].')
        secrets[name] = tuple(dict.fromkeys((*secrets.get(name, ()), *(_host(name, host) for host in hosts))))
    if len(secrets) > _MOST_SECRETS:
        raise SandboxPolicyError(f"A policy holds at most {_MOST_SECRETS} secrets, not {len(secrets)}.")
    return tuple((str.__str__(name), hosts) for name, hosts in secrets.items())


def checked_variables(given: Any) -> tuple[tuple[str, str], ...]:
    pairs = _pairs("env", given, '{"CI": "1"}')
    for name, value in pairs:
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise SandboxPolicyError("env holds a name that no variable can have. It can't be empty or hold `=`.")
        if not isinstance(value, str) or "\0" in value:
            raise SandboxPolicyError(f"env: the value of {quoted(name)} must be text, with no NUL. Put it in quotes.")
    return tuple({str.__str__(name): str.__str__(value) for name, value in pairs}.items())


def _host(name: str, entry: object) -> str:
    if isinstance(entry, str) and "." not in entry and ":" not in entry and len(entry) > 20:
        raise SandboxPolicyError(f"The secret {name} takes hosts. Its value comes from the variable of that name.")
    try:
        (entry,) = checked_hosts((entry,))
    except SandboxPolicyError as error:
        raise SandboxPolicyError(str(error).replace("allow_hosts", f"The secret {name}", 1)) from None
    if entry.endswith(":*"):
        raise SandboxPolicyError(f"The secret {name} is sent only over HTTPS, so {quoted(entry)} must name its port.")
    host, port = split_port(entry)
    if re.fullmatch(_WHOLE_DOMAIN, host.lower()):
        raise SandboxPolicyError(f"The secret {name} would go to anyone's host under {quoted(entry)}. Name its hosts.")
    if port == 80:
        raise SandboxPolicyError(f"The secret {name} is sent only over HTTPS, and {quoted(entry)} is for plain HTTP.")
    return entry


def _pairs(field: str, given: Any, example: str) -> list[tuple[Any, Any]]:
    pairs = list(given.items()) if hasattr(given, "items") else given
    if not isinstance(pairs, (list, tuple)) or not all(
        isinstance(one, (list, tuple)) and len(one) == 2 for one in pairs
    ):
        raise SandboxPolicyError(f"{field} must map names to values, as {example} does.")
    return [(name, value) for name, value in pairs]
