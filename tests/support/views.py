"""Running a shell line under the workspace profile, as one run and as a command of a lasting sandbox."""

import os
import subprocess

import governor

WORKSPACE = governor.SANDBOX_WORKSPACE.replace(use_landlock=False, wall_seconds=120)
SYSTEM_PATH = {"PATH": "/usr/bin:/bin"}


def in_one_run(line, policy, **options):
    return governor.run_sandboxed(["bash", "-c", line], policy, **options)


def in_a_sandbox(line, policy, **options):
    with governor.Sandbox(policy, **options) as box:
        return box.run(line)


def workspace(*writable, ro=(), **changes):
    return WORKSPACE.with_binds(ro=ro, rw=writable).replace(**changes)


def git(folder, *arguments):
    settings = ["-c", "user.name=t", "-c", "user.email=t@example.org", "-c", "safe.directory=*"]
    return subprocess.check_output(["git", "-C", folder, *settings, *arguments], text=True)


def make_files(folder, contents):
    for name, text in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def whole_host(*options):
    """A command prefix with all of the host's files in view, but for its cgroups."""
    shared = [f"/{name}" for name in os.listdir("/") if name != "sys"] + ["/sys/devices"]
    return ["bwrap", *(word for path in shared for word in ("--dev-bind-try", path, path)), *options]
