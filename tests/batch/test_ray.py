"""A real two-node Ray cluster. Ray probes outside addresses, so it only ever runs in a network with no way out."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile

from support.host import CHECKOUT


def test_a_batch_outlives_the_death_of_a_node():
    # Not under pytest's own folder, whose path is too long for Ray's sockets.
    folder = tempfile.mkdtemp(prefix="ray-", dir="/tmp")
    # Whatever is left in the PID namespace ends with it.
    namespaces = ["unshare", "--map-root-user", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"]
    env = os.environ | {"RAY_USAGE_STATS_ENABLED": "0", "HOME": folder, "PYTHONPATH": str(CHECKOUT / "tests")}
    env |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    env.pop("RAY_ADDRESS", None)
    try:
        command = [*namespaces, sys.executable, "-m", "batch.two_nodes", folder]
        done = subprocess.run(command, env=env, stdout=subprocess.PIPE, text=True, timeout=280)
    finally:
        shutil.rmtree(folder)
    assert done.returncode == 0
    assert "every check passed" in done.stdout


def test_without_the_extra_the_error_says_what_to_install(batch, tmp_path):
    (tmp_path / "ray.py").write_text("raise ImportError")
    batch.write([{"id": 1, "argv": ["true"]}])
    done = batch.run("--ray", "127.0.0.1:1", env=os.environ | {"PYTHONPATH": str(tmp_path)})
    assert (done.returncode, batch.stored()) == (1, 0)
    assert ".[ray]" in done.stderr
