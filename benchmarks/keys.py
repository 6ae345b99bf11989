"""What a secret costs. The same client reaches one HTTPS server directly, through a tunnel, and with a secret."""

import contextlib
import http.server
import os
import ssl
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from harness import HERE, MIB, alternate, host, ratio_row

from governor import SANDBOX_WORKSPACE, Sandbox

NAME = "203.0.113.7"
CLIENT = f"""
import http.client, os, sys, time
connection = http.client.HTTPSConnection("{NAME}")
def get(path):
    connection.request("GET", path, headers={{"Authorization": "Bearer " + os.environ.get("KEY", "none")}})
    reply = connection.getresponse()
    assert reply.status == 200
    while reply.read1(1 << 20) and reply.length != 0:
        pass
    reply.close()
get("/0/0")
count, began = int(sys.argv[2]), time.perf_counter()
for _ in range(count):
    get(sys.argv[1])
print((time.perf_counter() - began) / count)
"""
# figure: (the path, which gives the number of chunks and their size; the target)
LOADS = {
    "a request on a kept-alive connection": ("/0/0", {"at_most": 3}),
    "speed of 64 MiB, streamed in chunks of 64 KiB": ("/1024/65536", {"at_least": 0.4}),
    "speed of 5,000 streamed events of 200 bytes": ("/5000/200", {"at_least": 0.4}),
}


class Site(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    text = os.urandom(MIB).hex().encode()

    def do_GET(self):
        count, size = map(int, self.path.split("/")[1:])
        self.send_response(200)
        self.send_header(*(("Transfer-Encoding", "chunked") if count else ("Content-Length", 5)))
        self.end_headers()
        chunk = b"%x\r\n%s\r\n" % (size, self.text[:size])
        for _ in range(count):
            self.wfile.write(chunk)
        self.wfile.write(b"0\r\n\r\n" if count else b"hello")

    def log_message(self, *_):
        pass


def measure():
    if not host.IN_GUEST:  # The proxy is the same on every backend.
        subprocess.run([HERE.parent / "tests/network/enter", sys.executable, __file__], check=True)


def _serve(folder):
    from governor._network import authority  # Not every guest has cryptography.

    own = authority.own_authority.__wrapped__()
    (folder / "ca.pem").write_bytes(own[0])
    (folder / "server.pem").write_bytes(authority.issue(own, NAME))
    server, context = http.server.ThreadingHTTPServer(("", 443), Site), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(folder / "server.pem")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ |= {"SSL_CERT_FILE": str(folder / "ca.pem"), "KEY": "sk-" + os.urandom(24).hex()}
    os.environ.pop("SSL_CERT_DIR", None)


def _turns(box, path):
    def turns(count):
        result = box.run(["python3", "-S", "-c", CLIENT, path, str(count)])
        assert result.ok, result.for_model()
        return float(result.stdout)

    return turns


def _inside():
    assert os.environ["TEST_NETWORK_NAMESPACE"] == os.readlink("/proc/self/ns/net")
    ways = {
        "direct": {"deny_network": False},
        "a tunnel": {"allow_hosts": [NAME]},
        "a secret": {"secrets": {"KEY": NAME}},
    }
    with contextlib.ExitStack() as stack:
        _serve(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        policies = {way: SANDBOX_WORKSPACE.replace(cpu_cores=None, **fields) for way, fields in ways.items()}
        boxes = {way: stack.enter_context(Sandbox(policy, backend="portable")) for way, policy in policies.items()}
        for figure, (path, target) in LOADS.items():
            times = alternate({way: _turns(box, path) for way, box in boxes.items()}, 7, 0.2)
            for way, goal in (("a tunnel", {}), ("a secret", target)):
                pair = (times[way], times["direct"]) if "at_most" in target else (times["direct"], times[way])
                ratio_row(f"{figure}, {way} / direct", *pair, **goal).report()


if __name__ == "__main__":
    _inside()
