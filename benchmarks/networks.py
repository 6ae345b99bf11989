"""What a sandbox's way out costs, beside an open network and the last release, and what a Network costs."""

import contextlib
import http.server
import logging
import os
import statistics
import subprocess
import sys
import threading
import time

import psutil
from harness import BACKENDS, HERE, MIB, Row, alternate, host, in_context, ratio_row, scaled, workers

from governor import SANDBOX_WORKSPACE, Network, Sandbox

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
import socket, sys
while True:
    socks = [socket.create_connection((sys.argv[1], 80)) for _ in range(500)]
    for sock in socks:
        sock.sendall(b"GET /0 HTTP/1.0\\r\\n\\r\\n")
    served = sum(sock.makefile("rb").read().endswith(b"hello") for sock in socks)
    print(served, flush=True)
    if served:
        break
    for sock in socks:
        sock.close()
"""
SOURCE = """
import socket
block, server = bytes(1 << 20), socket.create_server(("", 80))
print(flush=True)
while True:
    with server.accept()[0] as client:
        for _ in range(int(client.recv(100))):
            client.sendall(block)
"""
SINK = """
import socket, sys, time
room, began = bytearray(1 << 20), time.perf_counter()
with socket.create_connection((sys.argv[1], 80)) as server:
    server.sendall(sys.argv[2].encode())
    while server.recv_into(room):
        pass
print(time.perf_counter() - began)
"""
BACKEND = BACKENDS[-1]
MIBS = 64 if host.IN_GUEST else 1024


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
    subprocess.run(in_context(BACKEND, [HERE.parent / "tests/network/enter", sys.executable, __file__]), check=True)


def _number(box, argv):
    result = box.run(argv)
    assert result.ok, result.for_model()
    return float(result.stdout)


def _downloads(direct, proxied):
    curl = ["curl", "-fsS", "-o", "/dev/null", "-w", "%{speed_download}", f"http://{NAME}/{MIBS}"]
    [proxy] = [child for child in psutil.Process().children(True) if child.name() == "governor-proxy"]
    _number(proxied, [*curl[:-1], f"http://{NAME}/1"])
    before = proxy.memory_info().rss
    rounds = [(_number(direct, curl), _number(proxied, curl)) for _ in range(7)]
    ratio, speed = sorted((ours / theirs, ours) for theirs, ours in rounds)[3]
    Row(
        "a download from an allowed host / direct, speed", ratio, "x", f"{speed / MIB:.0f} MiB/s", at_least=0.6
    ).report()
    with open(f"/proc/{proxy.pid}/status") as status:
        peak = int(status.read().split("VmHWM:")[1].split()[0]) << 10
    Row("growth of the proxy over those", (peak - before) / MIB, "MiB", f"from {before / MIB:.0f}", at_most=4).report()


def _requests(direct, proxied, neighbour):
    def requests_in(box):
        return lambda count: _number(box, ["python3", "-S", "-c", SMALL, str(count)])

    times = alternate({"direct": requests_in(direct), "proxied": requests_in(proxied)}, 7, 0.2)
    ratio_row("a lookup and a small request / direct", times["proxied"], times["direct"]).report()
    served = _number(proxied, ["python3", "-S", "-c", CROWD, NAME])
    Row("connections served at once, of 500", served, "", at_least=500).report()
    with neighbour.start(["python3", "-S", "-c", CROWD, "refused.test"]) as flood:
        flood.stdout.readline()
        flooded = [requests_in(proxied)(50) for _ in times["proxied"]]
    ratio_row("small request beside a flood on 500 connections / alone", flooded, times["proxied"]).report()


def _beside_the_release():
    if not (release := os.environ.get("BENCH_RELEASE")):
        return
    figures = {
        "opening with allow_hosts": ("sandbox-open-allowing", 1.2),
        "a lookup and a small request": ("small-request", 1.5),
    }
    for figure, (name, target) in figures.items():
        with workers({"ours": (name, BACKEND), "released": (name, BACKEND, release)}) as contenders:
            times = alternate(contenders, 11, 0.4)
        ratio_row(f"{figure} / the release's", times["ours"], times["released"], at_most=target).report()


def _between_members():
    policy = SANDBOX_WORKSPACE.replace(cpu_cores=None)
    with Network() as network, Sandbox(policy, backend=BACKEND) as one, Sandbox(policy, backend=BACKEND) as other:
        network.connect(one, aliases=["source"])
        network.connect(other)
        with one.start(["python3", "-S", "-c", SOURCE]) as source:
            source.stdout.readline()
            sink = ["python3", "-S", "-c", SINK]
            rounds = [
                (_number(one, [*sink, "localhost", str(MIBS)]), _number(other, [*sink, "source", str(MIBS)]))
                for _ in range(7)
            ]
    ratio, seconds = sorted((loopback_s / across_s, across_s) for loopback_s, across_s in rounds)[3]
    Row("between two members / the loopback, speed", ratio, "x", f"{MIBS / seconds:.0f} MiB/s", at_least=0.7).report()


def _many_networks():
    """Each opening includes joining its network. One opening is too noisy, so a tenth at each end is compared."""
    count = scaled(100, 10)
    times = []
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            network = stack.enter_context(Network())
            for _ in range(3):
                began = time.perf_counter()
                network.connect(stack.enter_context(Sandbox(backend=BACKEND)))
                times.append(time.perf_counter() - began)
    tenth = len(times) // 10
    first, last = statistics.median(times[:tenth]), statistics.median(times[-tenth:])
    figure = f"{3 * count} sandboxes on {count} networks: the last opening / the first"
    Row(figure, last / first, "x", f"{last * 1000:.1f} ms", at_most=1.5).report()


def _inside():
    logging.disable(logging.WARNING)
    assert os.environ["TEST_NETWORK_NAMESPACE"] == os.readlink("/proc/self/ns/net")
    with open("/dev/shm/hosts", "a") as hosts:
        print("203.0.113.7", NAME, file=hosts)
    threading.Thread(target=Server(("", 80), Site).serve_forever, daemon=True).start()
    opened = SANDBOX_WORKSPACE.replace(allow_hosts=[NAME], cpu_cores=None)
    policies = (opened.replace(allow_hosts=[], deny_network=False), opened, opened)
    with contextlib.ExitStack() as stack:
        direct, proxied, neighbour = (stack.enter_context(Sandbox(each, backend=BACKEND)) for each in policies)
        _downloads(direct, proxied)
        _requests(direct, proxied, neighbour)
    _beside_the_release()
    _between_members()
    _many_networks()


if __name__ == "__main__":
    _inside()
