"""What a sandbox reaches and what reaches it: secrets, live changes, published ports and other sandboxes."""

import socket
import subprocess

from support.policies import strict

from governor import Sandbox
from soak.sandboxes import pools, servers
from soak.sandboxes.servers import GREETING, GREETING_HOSTS, GREETING_PORT
from soak.sandboxes.tally import Fault, Unreachable
from soak.sandboxes.visits import busybox

_LOOPBACK = "127.0.0.1"


def use_secret(visit):
    number = visit.chance.randrange(1000)
    visit.box.set_secret("KEY", servers.key_number(number))
    ask = f'exec curl -sS -H "X-Key: $KEY" https://{servers.KEYED_HOST}/{number}'
    result = visit.run(["sh", "-c", ask], exit_code=None)
    if result.stdout.startswith(b"False") or b"the-key" in result.stdout:
        raise Fault(f"the wrong value went out, or the right one came back: {result}")
    if not result.stdout.startswith(b"True stand-in"):
        raise Unreachable(f"a secret's host was out of reach: {result}")


def change_live(visit, host_ports, patience_s=60):
    """Open one place, and then another in its stead while a connection to the first is still there."""
    places = [(_LOOPBACK, port) for port in host_ports] + [(host, GREETING_PORT) for host in GREETING_HOSTS]
    first, second = visit.chance.sample(places, 2)
    _allow_only(visit.box, first)
    with visit.box.start(busybox("nc", *first), stdin=subprocess.PIPE) as client:
        if client.stdout.readline() != GREETING:
            raise Unreachable(f"{first} was allowed, and is out of reach: {client.communicate()}")
        _allow_only(visit.box, second)
        try:
            visit.tally.judge(client.wait(patience_s))
        except subprocess.TimeoutExpired:
            raise Fault(f"a connection to {first} outlived its permission") from None
    refused = visit.run(busybox("nc", *first), exit_code=None)
    if refused.stdout:
        raise Fault(f"{first} is no longer allowed, and was reached: {refused}")
    if first[0] != _LOOPBACK and first not in [(denial.host, denial.port) for denial in refused.denied]:
        raise Unreachable(f"the refusal of {first} is not in {refused}")
    reached = visit.run(busybox("nc", *second), exit_code=None)
    if reached.stdout != GREETING:
        raise Unreachable(f"{second} was allowed, and is out of reach: {reached}")


def publish(visit):
    port, word = _serve_a_word(visit, visit.box)
    host_port = visit.box.publish(port)
    try:
        with socket.create_connection((_LOOPBACK, host_port), timeout=60) as client, client.makefile("rb") as reply:
            client.sendall(b"GET / HTTP/1.0\r\n\r\n")
            page = reply.read()
    except OSError as error:
        raise Unreachable(f"a published port gave {error!r}") from None
    if not page.endswith(word):
        raise Unreachable(f"a published port gave {page}, and not {word}")


def meet_a_peer(visit, network):
    """All lanes share the network, so others join it, leave it and die on it meanwhile."""
    alias = f"peer-{visit.new_word()}"
    with visit.opened(Sandbox, strict().replace(**pools.LIMITS)) as peer:
        address = network.connect(peer, aliases=[alias])
        port, word = _serve_a_word(visit, peer)
        network.connect(visit.box)
        fetched = _fetch(visit, alias, port)
        if fetched.stdout != word:
            raise Unreachable(f"a peer on the same network did not give {word}: {fetched}")
        network.disconnect(visit.box)
        fetched = _fetch(visit, visit.chance.choice([alias, address]), port)
        if fetched.ok:
            raise Fault(f"a sandbox that has left a network still reaches its peer: {fetched}")


def _allow_only(box, place):
    host, port = place
    if host == _LOOPBACK:
        box.update(allow_hosts=[], host_ports=[port])
    else:
        box.update(allow_hosts=[f"{host}:{port}"], host_ports=[])


def _serve_a_word(visit, box):
    """httpd goes into the background once it listens. No two of a visit's servers have the same port."""
    port = next(visit.ports)
    word = visit.new_word()
    script = 'mkdir /tmp/$0; printf $0 >/tmp/$0/index.html; exec "$2" httpd -p $1 -h /tmp/$0'
    visit.run(busybox("sh", "-ec", script, word, port, *busybox()), box)
    return port, word.encode()


def _fetch(visit, host, port):
    return visit.run(busybox("wget", "-qO-", f"http://{host}:{port}/"), exit_code=None)
