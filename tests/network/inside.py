"""Python that runs in a sandbox and uses bare sockets."""

import textwrap

from support.leftovers import helpers, keeper_of

import governor

_PRELUDE = """\
import errno, hashlib, http.client, json, os, socket, sys

def send(data, host="allowed.test", port=80):
    sock = socket.create_connection((host, port))
    sock.sendall(data)
    return sock

def get(path, *headers):
    return "\\r\\n".join([f"GET {path} HTTP/1.1", "Host: allowed.test", *headers, "", ""]).encode()

def fate(host, port):
    # What becomes of a request: its status, or how it failed.
    try:
        return send(get("/hello"), host, port).recv(12)[9:].decode() or "closed"
    except socket.gaierror as error:
        return "no-such-name" if error.errno == socket.EAI_NONAME else "no-answer"
    except (ConnectionResetError, BrokenPipeError):
        return "reset"
    except OSError as error:
        return errno.errorcode[error.errno]

def response(sock, method="GET"):
    reply = http.client.HTTPResponse(sock, method=method)
    reply.begin()
    return reply

def everything(sock):
    return sock.makefile("rb").read()
"""


def python(code):
    return ["/usr/bin/python3", "-S", "-u", "-c", _PRELUDE + textwrap.dedent(code)]


def printed(box, code):
    result = box.run(python(code))
    assert result.ok, result.for_model()
    return result.stdout.decode().split()


def fates(box, *places):
    """What becomes of a request to each `(host, port)`."""
    return printed(box, f"print(*[fate(*place) for place in {places!r}])")


def proxy_process():
    """Each value that a test has given to one of Governor's settings has a template, and so a proxy, of its own."""
    with governor.SandboxedProcess(["sleep", "60"], governor.SANDBOX_DEFAULT) as run:
        template = keeper_of(run).parent()
    [process] = [each for each in helpers("governor-proxy") if each.ppid() == template.pid]
    return process
