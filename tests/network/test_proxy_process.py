"""The proxy's life, and the bounds on what one agent can cost it."""

import threading
from subprocess import PIPE

import psutil
import pytest
from support import callers
from support.leftovers import is_dead, keeper_of
from support.waiting import until

from governor import Denial
from network.inside import printed, proxy_process, python
from network.test_ports import fetch, serve

HELLO = "curl -sS http://allowed.test/hello"
CALLER = """
    import psutil
    from governor import SANDBOX_STRICT, Sandbox
    def proxies(): return [child.pid for child in psutil.Process().children(True) if child.name() == "governor-proxy"]
    opened = SANDBOX_STRICT.replace(allow_hosts=["allowed.test"])
"""


def test_only_a_policy_that_opens_something_starts_a_proxy_and_it_ends_with_its_caller():
    code = """
    with Sandbox(SANDBOX_STRICT) as box:
        assert b"proxy" not in box.run("env").stdout + run_sandboxed(["env"], SANDBOX_STRICT).stdout
        assert not proxies()
    with Sandbox(opened), Sandbox(opened):
        run_sandboxed(["true"], opened)
        print(*proxies())
    """
    [pid] = callers.words(callers.script(CALLER + code))
    assert not psutil.pid_exists(int(pid))


def test_it_ends_when_its_caller_is_killed(spawn, internet):
    code = """
    box = Sandbox(opened)
    box.start("curl -sN http://allowed.test/silence").stdout.readline()
    print(*proxies(), flush=True)
    sys.stdin.read()
    """
    caller = spawn(callers.script(CALLER + code))
    proxy = psutil.Process(int(caller.stdout.readline()))
    caller.kill()
    assert until(lambda: is_dead(proxy)) and internet.client_left.wait(30)


def test_a_proxy_that_cant_start_is_an_error_that_says_why(tmp_path):
    (tmp_path / "h11.py").write_text("raise ImportError('h11 is hidden by a test')")
    code = "    run_sandboxed(['true'], SANDBOX_STRICT); run_sandboxed(['true'], opened)"
    done = callers.call(callers.script(CALLER + code), env={"PYTHONPATH": tmp_path})
    assert "SandboxNotAvailable" in done.stderr and "h11 is hidden by a test" in done.stderr


def test_without_the_proxy_nothing_is_reachable(sandbox, internet):
    box = sandbox("allowed.test")
    proxy = proxy_process()
    proxy.suspend()
    try:
        assert box.run(HELLO, timeout=0.5).outcome == "wall_time" and internet.connections == []
    finally:
        proxy.resume()
    assert box.run(HELLO).stdout == b"hello"


def test_a_proxy_that_is_killed_is_replaced_with_the_same_rules(sandbox):
    box = sandbox("allowed.test")
    port = box.publish(8000)
    remembered = printed(box, "print(socket.gethostbyname('other.test'), socket.gethostbyname('allowed.test'))")
    with serve(box), box.start("curl -sN http://allowed.test/silence") as client:
        client.stdout.readline()
        for _ in range(5):
            (proxy := proxy_process()).kill()
            until(lambda: is_dead(proxy))
            assert box.run(HELLO).stdout == b"hello" and box.run("curl -s http://other.test").denied and fetch(port)
        assert box.run(f"curl -s http://{remembered[0]}").denied == (Denial("other.test", 80, 1),)
        assert box.run(f"curl -s http://{remembered[1]}/hello").stdout == b"hello"
        assert client.wait().exit_code in (18, 56)


def test_it_outlives_another_boxs_keeper(sandbox):
    box, other = sandbox("allowed.test"), sandbox("allowed.test")
    proxy = proxy_process()
    with other.start("sleep 100") as command:
        keeper_of(command).kill()
        assert command.wait().outcome == "lost"
    assert box.run(HELLO).ok and proxy_process() == proxy


def test_runs_leave_nothing_in_the_proxy(run, sandbox):
    assert sandbox("allowed.test").run(f"{HELLO} http://allowed.test/blocks/1").ok
    proxy = proxy_process()
    before = proxy.num_fds()
    for _ in range(10):
        assert run(f"{HELLO} http://other.test https://allowed.test/hello", "allowed.test", host_ports=[80]).ok
    until(lambda: proxy.num_fds() <= before and proxy.num_threads() == 1)


def test_500_connections_work_at_once(sandbox):
    code = """
        socks = [send(b"") for _ in range(500)]
        for sock in socks: sock.sendall(get("/hello"))
        print(sum(response(sock).read() == b"hello" for sock in socks))
    """
    assert printed(sandbox("allowed.test"), code) == ["500"]


def test_an_agent_at_its_bound_on_connections_is_told_so_and_others_go_on(sandbox):
    code = """
        held = [send(b"GET /") for _ in range(1024)]
        print(response(send(b"")).reason)
        sys.stdin.read()
    """
    box, other = sandbox("allowed.test"), sandbox("allowed.test")
    with box.start(python(code), stdin=PIPE) as hog:
        assert b"connections open, which is the most" in hog.stdout.readline()
        assert other.run(HELLO).stdout == b"hello"
    until(lambda: box.run(HELLO).stdout == b"hello")


def test_an_agent_that_does_not_read_costs_little_memory_and_gets_only_its_own_bytes(sandbox):
    code = """
        socks = [send(get("/blocks/4")) for _ in range(100)]
        replies = [response(sock) for sock in socks]
        print(sys.stdin.readline(), end="")
        sys.stdin.read()
        print(len({hashlib.md5(reply.read()).digest() for reply in replies}))
    """
    box, other = sandbox("allowed.test"), sandbox("allowed.test")
    before = proxy_process().memory_info().rss
    with box.start(python(code), stdin=PIPE) as slow:
        slow.stdin.write(b"go\n")
        slow.stdin.flush()
        assert slow.stdout.readline() == b"go\n"
        assert other.run("curl -s http://allowed.test/blocks/100 | wc -c").stdout == b"100000300\n"
        assert proxy_process().memory_info().rss - before < 16 << 20
        slow.stdin.close()
        assert slow.stdout.read() == b"1\n"


def test_one_agents_slow_names_dont_hold_up_anothers(sandbox, internet):
    release = threading.Event()
    internet.names = {f"n{number}.slow.test": lambda _: release.wait(60) and None for number in range(60)}
    box, other = sandbox("*.slow.test"), sandbox("allowed.test")
    code = f"""
        import threading
        for name in {list(internet.names)}:
            threading.Thread(target=fate, args=[name, 80]).start()
        sys.stdin.read()
    """
    with box.start(python(code), stdin=PIPE):
        until(lambda: len(set(internet.lookups)) >= 8)
        assert other.run(HELLO).stdout == b"hello"
        assert proxy_process().num_threads() <= 10
    box.close()
    release.set()
    until(lambda: proxy_process().num_threads() == 1)


@pytest.mark.parametrize("host", ["other.test", "allowed.test"])
def test_a_flood_holds_up_neither_a_deadline_nor_another_agent(sandbox, host):
    code = f"""
        for turn in range(1000):
            for sock in [send(get("/hello", "Connection: close"), {host!r}) for _ in range(100)]:
                everything(sock)
            print(turn)
    """
    other = sandbox("allowed.test")
    assert other.run("curl -s http://allowed.test/blocks/1 | wc -c").ok
    before = proxy_process().num_fds()
    with sandbox("allowed.test") as box, box.start(python(code)) as flood:
        flood.stdout.readline()
        assert other.run(HELLO).stdout == b"hello"
        flood.update(wall_seconds=0.01)
        assert flood.wait().outcome == "wall_time"
    until(lambda: proxy_process().num_fds() <= before)
    assert other.run(HELLO).ok  # The server has now taken all of the flood's connections.


def test_after_the_templates_death_a_new_run_gets_a_new_proxy(internet):
    code = """
    import time
    run_sandboxed(["true"], SANDBOX_STRICT)
    [template] = psutil.Process().children()
    [keeper] = template.children()
    template.kill()
    while keeper.is_running() and keeper.status() != "zombie":
        time.sleep(0.01)
    print(run_sandboxed(["curl", "-s", "http://allowed.test/hello"], opened).stdout.decode())
    """
    assert callers.words(callers.script(CALLER + code)) == ["hello"]


def test_after_the_templates_death_a_live_sandbox_still_gets_a_proxy(internet):
    code = """
    from governor import SANDBOX_WORKSPACE
    with Sandbox(SANDBOX_WORKSPACE) as box:
        [template] = psutil.Process().children()
        [keeper] = template.children()
        template.kill()
        box.update(allow_hosts=["allowed.test"])
        for _ in range(2):
            print(box.run("curl -s http://allowed.test/hello").stdout.decode())
            [proxy] = [child for child in keeper.children() if child.name() == "governor-proxy"]
            proxy.kill()
            psutil.wait_procs([proxy])
        print(box.run("curl -s http://allowed.test/hello").stdout.decode())
        [proxy] = [child for child in keeper.children() if child.name() == "governor-proxy"]
    print(proxy.pid)
    """
    *answers, pid = callers.words(callers.script(CALLER + code))
    assert answers == ["hello"] * 3
    until(lambda: not psutil.pid_exists(int(pid)) or is_dead(psutil.Process(int(pid))))


def test_if_the_listeners_cant_be_made_the_program_never_runs(tmp_path):
    """A keeper that is short of descriptors fails at the last moment, when bubblewrap is all set."""
    code = f"""
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (150, 150))
    policy = SANDBOX_STRICT.replace(nofile=None, bind_rw=[{str(tmp_path)!r}])
    for count in (100, 1):
        try:
            run_sandboxed(["touch", str(count)], policy.replace(host_ports=range(8000, 8000 + count)))
        except SandboxNotAvailable as error:
            print(error)
    """
    done = callers.call(callers.script(CALLER + code))
    assert "need a listener" in done.stdout and "Too many open files" in done.stdout, done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["1"]
