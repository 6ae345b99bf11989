"""`message` says when the sandbox is why a command failed, and only then."""

import asyncio
import time

import pytest
from support.views import SYSTEM_PATH, make_files, workspace

from governor import SANDBOX_STRICT, run_sandboxed_async


@pytest.mark.parametrize("line", ["cat '{}'", "/usr/bin/python3 -c \"open('{}')\"", "cat '../my data/file'"])
def test_a_path_outside_the_view_is_named_if_the_host_has_it(shell, work, on_disk, line):
    path = on_disk / "my data/file"
    assert "view" not in shell(line.format(path), workspace(work)).message
    make_files(on_disk, {path: ""})
    assert f"{path} exists on the host" in shell(line.format(path), workspace(work)).message


def test_a_command_that_succeeds_gets_no_advice(shell, work):
    assert "view" not in shell(f"ls {work}; true", workspace()).message


def test_a_program_on_the_hosts_path_is_named(shell, work):
    make_files(work, {"tool": "#!/bin/sh"})
    (work / "tool").chmod(0o755)
    variables = {"PATH": f"{work}:{SYSTEM_PATH['PATH']}"}
    assert f"bind {work} with bind_ro" in shell("tool", workspace(), extra_env=variables).message
    assert "bind" not in shell("no-such-tool", workspace(), extra_env=variables).message
    assert shell("tool", workspace(ro=[work]), extra_env=variables).ok


def test_a_read_only_bind_is_named(shell, work):
    assert f"{work} is bound read-only" in shell("touch file", workspace(ro=[work]), cwd=work).message


def test_a_single_bound_file_cannot_be_replaced_and_the_fix_works(shell, work):
    line = f"sed -i s/a/b/ {make_files(work, {'file': 'a'})}/file"
    for readonly_root in (True, False):
        assert f"bind its folder, {work}" in shell(line, workspace(work / "file", readonly_root=readonly_root)).message
    assert shell(line, workspace(work)).ok


def test_a_link_between_two_binds_is_explained(shell, work):
    make_files(work, {"a/file": "", "b/file": ""})
    line = f"ln {work}/a/file {work}/b/link"
    assert "bind one folder that holds both" in shell(line, workspace(work / "a", work / "b")).message
    assert shell(line, workspace(work)).ok


def test_a_closed_network_is_named(shell):
    # The sandbox's own network namespace has no route, and the address is one kept for documentation.
    assert "deny_network" in shell(": </dev/tcp/192.0.2.1/80", workspace()).message
    assert "deny_network" not in shell(": </dev/tcp/127.0.0.1/1", workspace()).message
    assert "deny_network" not in shell("echo Network is unreachable >&2; false", workspace(deny_network=False)).message


def test_a_claim_that_the_view_does_not_bear_out_is_ignored(shell, work):
    line = f"echo 'x: {work}/a: Read-only file system; {work}: No such file or directory; Device or resource busy' >&2"
    assert shell(f"{line}; false", workspace(work)).message.count(". ") == 0


def test_escapes_in_a_path_do_not_reach_the_message(shell):
    message = shell("touch $'/a\\e[2Jb' 2>/dev/null || echo $'x: \"/a\\e[2Jb\": EROFS' >&2; false", workspace()).message
    assert "readonly_root" in message and "\x1b" not in message


def test_the_strict_profiles_task_limit_names_the_workspace_profile(shell):
    line = "for n in $(seq 40); do sleep 20 & done; wait"
    policy = SANDBOX_STRICT.replace(kill_on=["pids"])
    assert "workspace" in shell(line, policy).message
    assert "workspace" not in shell(line, policy.replace(nproc=20)).message


def test_a_caller_that_wakes_only_after_the_end_still_gets_the_hint(backend, work):
    async def beside_a_busy_task():
        policy = workspace(ro=[work])
        run = asyncio.ensure_future(run_sandboxed_async(["touch", "file"], policy, cwd=work, backend=backend))
        while not run.done():
            time.sleep(0.1)
            await asyncio.sleep(0)
        return run.result()

    assert f"{work} is bound read-only" in asyncio.run(beside_a_busy_task()).message
