"""In the extras guest, as root: Podman, gVisor, dbus-broker and systemd-oomd. It restarts the guest's services."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.callers import call, script, without_pystemd, words
from support.host import CHECKOUT
from support.policies import hit_names
from support.programs import misbehave

from governor import Outcome, Pool, SandboxPolicy, run_sandboxed

PROJECT = ["python3", CHECKOUT / "tests/support/project.py"]
IMAGE = """
cd "$1" && chmod 755 . && mkdir -p usr etc tmp var/tmp && chmod 1777 tmp var/tmp
for name in bin lib lib64 sbin; do ln -s usr/$name $name; done
cp -a /etc/alternatives /etc/passwd /etc/group /etc/ld.so.cache etc
tar -c . | podman import -q - localhost/bare
"""


@pytest.mark.parametrize("user", ["root", "tester"])
def test_a_project_builds_in_a_stock_podman_container(tmp_path, user):
    subprocess.run(["sh", "-ec", IMAGE, "sh", tmp_path], check=True)
    podman = ["podman", "run", "--rm", "--pull=never", "--network=none", "--user", user]
    mounts = ["-v", "/usr:/usr:ro", "-v", f"{CHECKOUT}:{CHECKOUT}:ro"]
    assert words([*podman, *mounts, "localhost/bare", *PROJECT]) == ["landlock", "portable"]


def test_runs_start_under_gvisor_and_claim_no_figure_that_it_lacks():
    caller = script("""
        from governor import SANDBOX_DEFAULT, Sandbox
        print(__import__("json").dumps(run_sandboxed(["sh", "-c", "exit 3"]).to_dict()))
        print(run_sandboxed(misbehave("hog 64 sleep 100"), SandboxPolicy(memory_bytes=32 << 20)).outcome.value)
        with Sandbox(SANDBOX_DEFAULT) as box:
            print(box.run("sleep 100 & exit 4").exit_code, box.run("sleep 100", timeout=1).outcome.value)
    """)
    done = call(["runsc", "--ignore-cgroups", "--network=none", "--platform=ptrace", "do", *caller], "portable")
    first, *rest = done.stdout.splitlines() or [done.stderr]
    assert rest == ["memory", "4 wall_time"], done.stderr
    result = json.loads(first)
    assert (result["exit_code"], result["usage"]["write_bytes"], result["enforced"]["write_bytes"]) == (3, None, "none")


@pytest.mark.parametrize("client", ["pystemd", "busctl"])
def test_launches_outlast_a_restart_of_dbus_broker_or_of_systemd(client, tmp_path):
    caller = script("""
        import subprocess
        print(run_sandboxed(["true"]).ok)
        line = "systemctl daemon-reexec && systemctl daemon-reexec && systemctl restart dbus-broker"
        with subprocess.Popen(line, shell=True) as upset:
            results = set()
            while upset.poll() is None:
                results.add(run_sandboxed(["true"]).ok)
        print(*results, run_sandboxed(["true"]).ok, upset.returncode)
    """)
    env = without_pystemd(tmp_path) if client == "busctl" else {}
    assert words(caller, "systemd", env=env) == ["True", "True", "True", "0"]


def test_a_kill_by_systemd_oomd_is_crowded_out():
    Path("/etc/systemd/oomd.conf").write_text("[OOM]\nDefaultMemoryPressureDurationSec=1s\n")
    subprocess.run(["systemctl", "restart", "systemd-oomd"], check=True)
    policy = SandboxPolicy(wall_seconds=200)
    with Pool("pressed") as pool:
        assert run_sandboxed(misbehave("hog 64"), policy, pool=pool, backend="systemd").ok
        pressure = ["MemoryHigh=8M", "ManagedOOMMemoryPressure=kill", "ManagedOOMMemoryPressureLimit=1%"]
        subprocess.run(["systemctl", "set-property", "--runtime", "governor-pressed.slice", *pressure], check=True)
        # Reading files keeps the kernel reclaiming, which systemd-oomd looks for as well as the stall.
        churn = [sys.executable, "-c", "import os; kept = b'x' * (64 << 20); os.system('cat /usr/bin/* >/dev/null')"]
        result = run_sandboxed(churn, policy, pool=pool, backend="systemd")
    assert (result.outcome, result.retryable, hit_names(result)) == (Outcome.CROWDED_OUT, True, {("memory", "host")})
