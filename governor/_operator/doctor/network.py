"""Trying a sandbox's gateway and its way out, against a listener of the doctor's own on the loopback."""

from __future__ import annotations

import contextlib
import dataclasses
import importlib.util
import socket
import sys
import threading

from governor._operator.doctor.finding import Finding, failed, try_out
from governor.errors import EXPECTED
from governor.policy import SANDBOX_WORKSPACE

_NAME = "network"
_GREETING = b"hello"
_PATIENCE_S = 30
_CLIENT = f"""
import socket, sys
with socket.create_connection(("refused.invalid", 80), {_PATIENCE_S}) as connection:
    assert connection.recv(12).endswith(b"403"), "The gateway gave no refusal."
with socket.create_connection(("127.0.0.1", int(sys.argv[1])), {_PATIENCE_S}) as connection:
    sys.stdout.buffer.write(connection.makefile("rb").read({len(_GREETING)}))
"""
_NEEDS = (
    "It needs bubblewrap, the kernel's modules veth, nf_tables and nft_tproxy, "
    "and a firewall that lets this user's programs connect to 127.0.0.1."
)


def network_finding() -> Finding:
    try:
        listener = _reachable_listener()
    except OSError as error:
        detail = f"This host's own loopback can't be used ({error.strerror or error})."
        return Finding(_NAME, False, detail, "Run `ip link set lo up` as root, and let the firewall pass 127.0.0.1.")
    with listener:
        threading.Thread(target=_greet, args=[listener], daemon=True).start()
        return _try_to_reach(listener.getsockname()[1])


def _try_to_reach(port: int) -> Finding:
    # No name is looked up outside. With an allowed one, the caller's own proxy variables are checked too.
    opened = SANDBOX_WORKSPACE.replace(use_landlock=False, allow_hosts=["doctor.invalid"], host_ports=[port])
    try:
        result = try_out([sys.executable, "-I", "-S", "-c", _CLIENT, str(port)], opened.with_python(), "portable")
    except EXPECTED as error:
        finding = failed(_NAME, error)
        return dataclasses.replace(finding, fix=finding.fix or _NEEDS)
    if result.stdout != _GREETING:
        complaints = result.stderr.decode(errors="replace").splitlines()
        why = complaints[-1] if complaints else result.message
        return Finding(_NAME, False, f"A test program could not reach the doctor's listener. {why}", _NEEDS)
    has_secrets = importlib.util.find_spec("cryptography") is not None
    tip = None if has_secrets else "For secrets, install the `secrets` extra."
    return Finding(
        _NAME, True, "A test program was refused a name, and reached a port of the host's through the proxy.", tip
    )


def _reachable_listener() -> socket.socket:
    """A loopback that is down can be listened on, so only a connection shows that it works."""
    with contextlib.ExitStack() as on_failure:
        listener = on_failure.enter_context(socket.create_server(("127.0.0.1", 0)))
        listener.settimeout(_PATIENCE_S)
        with socket.create_connection(listener.getsockname(), _PATIENCE_S):
            listener.accept()[0].close()
        on_failure.pop_all()
        return listener


def _greet(listener: socket.socket) -> None:
    with contextlib.suppress(OSError), listener.accept()[0] as connection:
        connection.sendall(_GREETING)
