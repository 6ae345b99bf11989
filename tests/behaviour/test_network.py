"""The network's openings on each backend and as each user. tests/network has the rest, on the portable backend."""

import pytest
from support import callers
from support.host import CHECKOUT

CALLER = """
    import contextlib, socket, threading
    from governor import SANDBOX_WORKSPACE, Sandbox

    def greet(server):
        while True:
            # The client of a tunnel hangs up without reading, and may have done so before we greet it.
            with server.accept()[0] as connection, contextlib.suppress(ConnectionError):
                connection.sendall(b"hello\\n")

    threading.Thread(target=greet, args=[socket.create_server(("", 80))], daemon=True).start()
    policy = SANDBOX_WORKSPACE.replace(allow_hosts=["203.0.113.7"], host_ports=[80], nproc=8)
    client = '''
        for host in 203.0.113.7 203.0.113.8; do
            exec 3<>/dev/tcp/127.0.0.1/${http_proxy##*:}
            printf 'CONNECT %s:80 HTTP/1.1\\\\r\\\\nHost: a\\\\r\\\\n\\\\r\\\\n' $host >&3
            read -r _ status _ <&3 && echo $status
        done
        cat </dev/tcp/127.0.0.1/80
    '''
    server = "import socket; s = socket.create_server(('', 8000)); print(); s.accept()[0].sendall(b'inside')"
    with Sandbox(policy) as box:
        for result in (run_sandboxed(["bash", "-c", client], policy), box.run(client)):
            print(result.stdout.decode(), *[denial.host for denial in result.denied], result.orphans_killed)
        with box.start(["/usr/bin/python3", "-Suc", server]) as process:
            process.stdout.readline()
            print(socket.create_connection(("127.0.0.1", box.publish(8000))).recv(6).decode())
"""


@pytest.mark.slow_in_guest
def test_a_run_and_a_sandbox_get_their_openings(backend):
    words = callers.words([CHECKOUT / "tests/network/enter", *callers.script(CALLER)], backend)
    assert words == ["200", "403", "hello", "203.0.113.8", "0"] * 2 + ["inside"]
