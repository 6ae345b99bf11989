"""The network's openings on each backend and as each user. tests/network has the rest, on the portable backend."""

import pytest
from support import callers
from support.host import CHECKOUT

CALLER = """
    import socket, threading
    from governor import SANDBOX_WORKSPACE, Network, Sandbox

    def greet(server):
        while True:
            with server.accept()[0] as connection:
                connection.sendall(b"hello\\n")

    threading.Thread(target=greet, args=[socket.create_server(("", 80))], daemon=True).start()
    with open("/dev/shm/hosts", "a") as hosts:
        print("203.0.113.7 allowed.test", file=hosts)
    policy = SANDBOX_WORKSPACE.replace(allow_hosts=["allowed.test"], host_ports=[80], nproc=8)
    client = "for host in allowed.test other.test 127.0.0.1; do read -rn 12 line </dev/tcp/$host/80; echo $line; done"
    server = "import socket; s = socket.create_server(('', 81)); print()\\nwhile 1: s.accept()[0].sendall(b'inside')"
    with Sandbox(policy) as box, Sandbox(SANDBOX_WORKSPACE) as other, Network() as network:
        for result in (run_sandboxed(["bash", "-c", client], policy), box.run(client)):
            print(result.stdout.decode(), *[denial.host for denial in result.denied], result.orphans_killed)
        with box.start(["/usr/bin/python3", "-Suc", server]) as process:
            process.stdout.readline()
            print(socket.create_connection(("127.0.0.1", box.publish(81))).recv(6).decode())
            network.connect(box, aliases=["server"])
            network.connect(other)
            other.update(allow_hosts=["allowed.test"])
            print(other.run("cat </dev/tcp/allowed.test/80; cat </dev/tcp/server/81").stdout.decode())
"""


@pytest.mark.slow_in_guest
@pytest.mark.verdict
def test_a_run_and_a_sandbox_get_their_openings_and_a_network(backend):
    words = callers.words([CHECKOUT / "tests/network/enter", *callers.script(CALLER)], backend)
    assert words == ["hello", "HTTP/1.1", "403", "hello", "other.test", "0"] * 2 + ["inside", "hello", "inside"]
