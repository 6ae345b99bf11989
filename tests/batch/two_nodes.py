"""The body of the Ray test. It runs as the first process of its own PID, network and host-name namespaces."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from support.images import busybox_root, write_layout
from support.programs import GIB, MIB, misbehave, sh, survivors
from support.waiting import until

from batch.conftest import Command

HEAD, WORKER, SHORT_OF_MEMORY, PORT = "127.0.0.2", "127.0.0.3", "127.0.0.4", 6379
ADDRESS = f"{HEAD}:{PORT}"
PATIENCE_S = 120


def start_node(name, ip, *flags, **variables):
    """A node with one CPU. Its host name is how results and jobs tell it from the other.

    It ignores SIGINT, as one does that a script starts in the background.
    """
    ray = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--disable-usage-stats"]
    ray += ["--num-cpus=1", f"--memory={GIB}", f"--object-store-memory={80 * MIB}", f"--node-ip-address={ip}"]
    named = ["unshare", "--uts", "sh", "-c", f'trap "" INT; hostname {name} && exec "$@"', "sh"]
    return subprocess.Popen([*named, *ray, *flags], stdout=sys.stderr, env=os.environ | variables)


def rays_processes(process):
    """Down to Ray's workers, and no further: what they started is for Governor to end."""
    below = [] if process.name().startswith("ray::") else process.children()
    return [process, *(found for child in below for found in rays_processes(child))]


def is_listening():
    with socket.socket() as probe:
        return probe.connect_ex((HEAD, PORT)) == 0


def job_folders(folder):
    return list(folder.glob("governor-job-*"))


def check_failover(ray, folder, worker):
    # The worker finishes one job and hangs in its second. The head holds its first until the worker is dead.
    line = f"""
        if [ $(uname -n) = worker ]; then
            mkdir {folder}/first || {{ cp id {folder}/stuck; exec {shlex.join(misbehave("sleep 200"))}; }}
        else
            touch {folder}/held; until [ -e {folder}/dead ]; do sleep 0.1; done
        fi 2>/dev/null; cat id; uname -n
    """
    jobs = [{"id": n, "argv": sh(line), "files": {"id": f"{n} "}} for n in range(24)]
    jobs.append({"id": "hog", "argv": misbehave("hog 128 sleep 60"), "policy": {"memory_bytes": "32M"}})
    jobs.append({"id": "missing", "argv": ["no-such-program"]})
    batch = Command(folder)
    batch.write(jobs)
    driver = batch.start(
        "--profile", "default", "--ray", ADDRESS, "--cpus", 1, "--memory", "256M", "--json", stderr=None
    )
    until(lambda: (folder / "stuck").exists() and (folder / "held").exists() and batch.stored(), PATIENCE_S)

    def free():
        resources = ray.available_resources()
        return resources.get("CPU", 0), resources["memory"]

    until(lambda: free() == (0, 2 * GIB - 2 * 256 * MIB))
    doomed = rays_processes(psutil.Process(worker.pid))
    left = [found for process in doomed for found in process.children(recursive=True) if found not in doomed]
    assert set(survivors()) & {process.pid for process in left}
    for process in doomed:
        process.kill()
    (folder / "dead").touch()

    summary = json.loads(driver.communicate(timeout=PATIENCE_S)[0])
    assert (driver.returncode, summary["outcomes"]) == (0, {"exited": 24, "memory": 1, "not_started": 1}), summary
    results = batch.results()
    assert set(results) == {job["id"] for job in jobs}
    assert all(results[n]["stdout"] == f"{n} {results[n]['node']}\n" for n in range(24))
    assert sorted(results[n]["node"] for n in range(24)) == ["head"] * 23 + ["worker"]
    stuck = int((folder / "stuck").read_text())
    assert results[stuck]["node"] == "head"
    assert (results[stuck]["attempts"], results["hog"]["attempts"]) == (2, 1)
    assert not psutil.wait_procs(left, timeout=30)[1]
    assert (survivors(), job_folders(folder)) == ([], [])


def check_interrupt(folder):
    batch = Command(folder)
    batch.out = folder / "interrupted.jsonl"
    batch.write({"id": n, "argv": misbehave("sleep 200")} for n in range(3))
    driver = batch.start("--profile", "default", "--ray", ADDRESS, "--cpus", 0.5, "--memory", "64M", stderr=None)
    until(lambda: len(survivors()) == 2, PATIENCE_S)
    driver.terminate()
    assert (driver.wait(PATIENCE_S), batch.stored()) == (128 + signal.SIGTERM, 0)
    until(lambda: not survivors() and not job_folders(folder))


def check_wrong_address(folder):
    batch = Command(folder)
    batch.out = folder / "unreached.jsonl"
    done = batch.run("--ray", "127.0.0.1:1")
    assert (done.returncode, batch.stored()) == (1, 0)
    assert "Can't join a Ray cluster at 127.0.0.1:1" in done.stderr


def check_python(ray):
    from governor import SANDBOX_OFF, run_batch

    (record,) = run_batch([{"id": 1, "argv": ["cat"], "stdin": b"\xff"}], SANDBOX_OFF, ray=ADDRESS)
    assert (record["node"], record["stdout_base64"], ray.is_initialized()) == ("head", "/w==", True)


def check_image_and_secret(folder):
    """The nodes started before the variable was set, so its value can only have come with the task."""
    from governor import SANDBOX_WORKSPACE, run_batch

    os.environ["KEY"] = "the-real-value"
    image = write_layout(folder / "image", [busybox_root()], WorkingDir="/srv")
    policy = SANDBOX_WORKSPACE.replace(cpu_cores=1, memory_bytes="256M", secrets={"KEY": ["api.example.test"]})
    job = {"id": 1, "argv": ["sh", "-c", "echo $PWD $KEY"], "policy": {"image": image}}
    (record,) = run_batch([job], policy, ray=ADDRESS)
    assert (record["node"], record["stdout"]) == ("head", "/srv stand-in-for-KEY-kept-by-governor\n"), record


def check_memory_monitor(ray, folder):
    """Only the new node has two CPUs, and Ray finds it short of memory at all times."""
    threshold = {"RAY_memory_usage_threshold": "0.001", "RAY_min_memory_free_bytes": "-1"}
    start_node("short", SHORT_OF_MEMORY, f"--address={ADDRESS}", "--num-cpus=2", **threshold)
    until(lambda: ray.cluster_resources().get("CPU") == 3, PATIENCE_S)
    from governor import SANDBOX_OFF, run_batch

    (record,) = run_batch([{"id": 1, "argv": misbehave("sleep 200")}], SANDBOX_OFF.replace(cpu_cores=2), ray=ADDRESS)
    assert (record["attempts"], record["outcome"]) == (4, None) and "OutOfMemoryError" in record["error"], record
    until(lambda: not survivors())


def main(folder):
    assert os.getpid() == 1 and os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    assert [name for name, state in psutil.net_if_stats().items() if state.isup] == ["lo"]
    os.environ |= {"TMPDIR": str(folder), "RAY_TMPDIR": str(folder)}
    start_node("head", HEAD, "--head", f"--port={PORT}", "--include-dashboard=false")
    import ray

    until(is_listening, PATIENCE_S)
    worker = start_node("worker", WORKER, f"--address={ADDRESS}")
    ray.init(address=ADDRESS)
    until(lambda: ray.cluster_resources().get("CPU") == 2 or worker.poll() is not None, PATIENCE_S)
    assert worker.poll() is None
    check_failover(ray, folder, worker)
    check_interrupt(folder)
    check_wrong_address(folder)
    check_python(ray)
    check_image_and_secret(folder)
    check_memory_monitor(ray, folder)
    print("every check passed")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
