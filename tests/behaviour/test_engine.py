"""`governor docker` on the kernel backends. tests/docker has the rest, on the portable backend."""

import json
import sys

import pytest
from support import callers
from support.host import CHECKOUT
from support.images import busybox_root
from support.insides import remove_folder

HARNESS = """
import docker, sys
client = docker.from_env(timeout=240)
client.api.import_image_from_file(sys.argv[1], repository="ground", tag="1", changes=["ENV PATH=/bin"])
client.networks.create("task", internal=True)
serve = ["sh", "-c", "echo served >/srv/index.html; exec httpd -f -h /srv"]
options = {"detach": True, "network": "task"}
server = client.containers.run("ground:1", serve, name="server", **options)
main = client.containers.run("ground:1", ["sleep", "600"], name="main", mem_limit="48m", **options)
print(main.exec_run(["sh", "-c", "until wget -qO- server 2>/dev/null; do sleep 0.1; done"]).output.decode())
for mib in (8, 96):
    print(main.exec_run(f"misbehave hog {mib}").exit_code)
    main.reload()
    print(main.status, main.attrs["State"]["OOMKilled"])
main.exec_run("touch /kept")
main.restart(timeout=0)
print(main.exec_run("ls /kept").output.decode())
"""


@pytest.mark.verdict
@pytest.mark.engine
@pytest.mark.slow_in_guest
@pytest.mark.backends("cgroup", "systemd")
def test_containers_reach_each_other_and_the_kernel_holds_their_memory(backend, on_disk):
    (on_disk / "root.tar").write_bytes(busybox_root())
    engine = [CHECKOUT / "tests/network/enter", *callers.GOVERNOR, "docker", "--report", on_disk / "report.json", "--"]
    try:
        argv = [*engine, sys.executable, "-c", HARNESS, on_disk / "root.tar"]
        words = callers.words(argv, backend, env={"GOVERNOR_STORE_DIR": on_disk / "store"})
    finally:
        remove_folder(str(on_disk / "store"))
    assert words == ["served", "0", "running", "False", "137", "running", "True", "/kept"]
    assert json.loads((on_disk / "report.json").read_text())["spoiled"] == []
    history = json.loads(callers.call([*callers.GOVERNOR, "history", "--agent", "main", "--json"], backend).stdout)
    killed = [run for run in history if run["backend"] == backend and run["hits"]]
    assert {run["enforced"]["memory_bytes"] for run in killed} == {"cgroup"}
