"""Python that runs in a sandbox and speaks to the proxy byte by byte."""

import os
import textwrap

from support.leftovers import helpers

_PRELUDE = """\
import hashlib, http.client, json, os, socket, sys
PROXY = ("127.0.0.1", int(os.environ["http_proxy"].rpartition(":")[2]))

def send(data):
    sock = socket.create_connection(PROXY)
    sock.sendall(data)
    return sock

def get(url, *headers):
    return "\\r\\n".join([f"GET {url} HTTP/1.1", "Host: ignored", *headers, "", ""]).encode()

def connect(place):
    return f"CONNECT {place} HTTP/1.1\\r\\nHost: {place}\\r\\n\\r\\n".encode()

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


def proxy_process():
    """Each state folder that a test has used has a template, and so a proxy, of its own."""
    state = os.environ["GOVERNOR_STATE_DIR"]
    [process] = [each for each in helpers("governor-proxy") if each.environ()["GOVERNOR_STATE_DIR"] == state]
    return process
