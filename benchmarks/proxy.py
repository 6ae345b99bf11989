"""What the proxy costs. The same client runs in a sandbox with allow_hosts, and in one with an open network."""

import contextlib
import http.server
import os
import subprocess
import sys
import threading

import psutil
from harness import HERE, MIB, Row, alternate, host, ratio_row

from governor import SANDBOX_WORKSPACE, Sandbox

NAME = "bench.test"
SMALL = """
import sys, time, urllib.request
count, began = int(sys.argv[1]), None
for _ in range(count + 1):
    assert urllib.request.urlopen("http://bench.test/0").read() == b"hello"
    began = began or time.perf_counter()
print((time.perf_counter() - began) / count)
"""
CROWD = """
import os, socket, sys
proxy = ("127.0.0.1", int(os.environ["http_proxy"].rpartition(":")[2]))
while True:
    socks = [socket.create_connection(proxy) for _ in range(500)]
    for sock in socks:
        sock.sendall(b"CONNECT %s:80 HTTP/1.1\\r\\nHost: a\\r\\n\\r\\n" % sys.argv[1].encode())
    opened = [sock for sock in socks if b" 200 " in sock.recv(1000)]
    for sock in opened:
        sock.sendall(b"GET /0 HTTP/1.0\\r\\n\\r\\n")
    print(sum(sock.makefile("rb").read().endswith(b"hello") for sock in opened), flush=True)
    if opened:
        break
    for sock in socks:
        sock.close()
"""


class Site(http.server.BaseHTTPRequestHandler):
    block = bytes(MIB)
    disable_nagle_algorithm = True

    def do_GET(self):
        blocks = [self.block] * int(self.path[1:]) or [b"hello"]
        self.send_response(200)
        self.send_header("Content-Length", sum(map(len, blocks)))
        self.end_headers()
        for block in blocks:
            self.wfile.write(block)

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 1024


def measure():
    if not host.IN_GUEST:  # The proxy is the same on every backend.
        subprocess.run([HERE.parent / "tests/network/enter", sys.executable, __file__], check=True)


def _number(box, argv):
    result = box.run(argv)
    assert result.ok, result.for_model()
    return float(result.stdout)


def _downloads(direct, proxied):
    curl = ["curl", "-fsS", "-o", "/dev/null", "-w", "%{speed_download}", f"http://{NAME}/1024"]
    [proxy] = [child for child in psutil.Process().children(True) if child.name() == "governor-proxy"]
    _number(proxied, [*curl[:-1], f"http://{NAME}/1"])
    before = proxy.memory_info().rss
    rounds = [[_number(direct, curl), _number(proxied, curl), _number(proxied, [*curl, "-p"])] for _ in range(3)]
    for column, how in ((1, "plain HTTP"), (2, "through CONNECT")):
        ratio, speed = sorted((speeds[column] / speeds[0], speeds[column]) for speeds in rounds)[1]
        Row(f"1 GiB download {how} / direct, speed", ratio, "x", f"{speed / MIB:.0f} MiB/s", at_least=0.5).report()
    with open(f"/proc/{proxy.pid}/status") as status:
        peak = int(status.read().split("VmHWM:")[1].split()[0]) << 10
    Row("growth of the proxy over those", (peak - before) / MIB, "MiB", f"from {before / MIB:.0f}", at_most=4).report()


def _requests(direct, proxied, neighbour):
    def requests_in(box):
        return lambda count: _number(box, ["python3", "-S", "-c", SMALL, str(count)])

    times = alternate({"direct": requests_in(direct), "proxied": requests_in(proxied)}, 7, 0.2)
    ratio_row("small request on a new connection / direct", times["proxied"], times["direct"], at_most=3).report()
    served = _number(proxied, ["python3", "-S", "-c", CROWD, NAME])
    Row("connections served at once, of 500", served, "", at_least=500).report()
    with neighbour.start(["python3", "-S", "-c", CROWD, "refused.test"]) as flood:
        flood.stdout.readline()
        flooded = [requests_in(proxied)(50) for _ in times["proxied"]]
    ratio_row("small request beside a flood on 500 connections / alone", flooded, times["proxied"]).report()


def _inside():
    assert os.environ["TEST_NETWORK_NAMESPACE"] == os.readlink("/proc/self/ns/net")
    with open("/dev/shm/hosts", "a") as hosts:
        print("203.0.113.7", NAME, file=hosts)
    threading.Thread(target=Server(("", 80), Site).serve_forever, daemon=True).start()
    opened = SANDBOX_WORKSPACE.replace(allow_hosts=[NAME], cpu_cores=None)
    policies = (opened.replace(allow_hosts=[], deny_network=False), opened, opened)
    with contextlib.ExitStack() as stack:
        direct, proxied, neighbour = (stack.enter_context(Sandbox(each, backend="portable")) for each in policies)
        _downloads(direct, proxied)
        _requests(direct, proxied, neighbour)


if __name__ == "__main__":
    _inside()
