"""`governor install`."""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import subprocess
import sys
import zlib
from pathlib import Path

import governor
from governor._operator.service.address import DEFAULT_ADDRESS, format_address, parse_address
from governor._state.location import state_dir, subfolder
from governor.cli import complain
from governor.cli.reach import add_all_users
from governor.errors import SandboxNotAvailable, SandboxPolicyError


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    add("--user", action="store_true", help="for this user's systemd manager, not the system's")
    add("-n", "--dry-run", action="store_true", help="show the files and what would be done, and change nothing")
    add("--listen", default=DEFAULT_ADDRESS, metavar="HOST:PORT", help="for the service (default: %(default)s)")
    add_all_users(parser, "the service reports and sweeps every user's runs. Whoever can reach its port sees them all")
    add("--runtime", action="store_true", help="under /run, so that they go at the next boot")
    add("--force", action="store_true", help="replace files that were edited, or that this command didn't write")


def run(args: argparse.Namespace) -> int:
    if sys.platform != "linux":
        raise SandboxNotAvailable("The units are for systemd, on Linux. Here, start `governor serve` in another way.")
    if not (args.user or args.dry_run or os.geteuid() == 0):
        raise SandboxNotAvailable("Only root can install for the system. Use sudo, or `governor install --user`.")
    if args.user and args.all_users:
        raise SandboxPolicyError("--all-users is for the system's service, which runs as root. Leave --user out.")
    files = _files(args)
    changed = {path: text for path, text in files.items() if _content(path) != text}
    foreign = [path for path in changed if os.path.lexists(path) and not _is_as_written(path)]
    if foreign and not args.force:
        raise SandboxPolicyError(
            f"{foreign[0]} was edited, or was not written by this command, so nothing was installed. "
            "Move your changes to a drop-in with `systemctl edit`, then use --force."
        )
    if _is_taken(*parse_address(args.listen)):
        trouble = f"{format_address(*parse_address(args.listen))} is in use, so the service would not start"
        if args.user and not (args.dry_run or args.force):
            raise SandboxPolicyError(
                f"{trouble}, and nothing was installed. Each user needs a port of their own: choose another with "
                "--listen, or use --force if this one will be free."
            )
        complain(f"{trouble}. Choose another port with --listen.")
    systemctl = ["systemctl", "--user"] if args.user else ["systemctl"]
    if args.dry_run:
        for path, text in files.items():
            print(f"==> would write {path}\n{text}" if path in changed else f"==> {path} is up to date")
        print("==> would run", *systemctl, "daemon-reload")
        return 0
    was_installed = any(os.path.lexists(path) for path in files)
    if args.user or _own_state_dir(args):
        subfolder("service", create=True)
    _write_all(changed)
    for path in files:
        print(f"wrote {path}" if path in changed else f"{path} is up to date")
    _reload(systemctl)
    start = "restart" if was_installed else "start" if args.runtime else "enable --now"
    print("To", "restart" if was_installed else "start", "the service:", *systemctl, start, "governor.service")
    if args.user:
        print("To keep it running while you are logged out: loginctl enable-linger")
    return 0


def _is_taken(host: str, port: int) -> bool:
    """Whether anything listens there but a `governor serve` of this user's, which the new one is to replace."""
    import psutil

    from governor._operator.service.listener import PortInUse, listen

    try:
        listen(host, port).close()
    except PortInUse:
        for process in psutil.process_iter(["uids", "cmdline"]):
            words = " ".join(process.info["cmdline"] or ())
            if "governor serve" in words and process.info["uids"] and process.info["uids"].effective == os.geteuid():
                with contextlib.suppress(psutil.Error):
                    # The method is called `connections` before psutil 6.
                    sockets = getattr(process, "net_connections", None) or process.connections
                    if any(one.status == psutil.CONN_LISTEN and one.laddr.port == port for one in sockets("tcp")):
                        return False
        return True
    except SandboxNotAvailable:
        pass  # The address may be one that the host gets only later.
    return False


def _files(args: argparse.Namespace) -> dict[Path, str]:
    package = Path(governor.__file__).parent
    # A wheel has the units inside the package, and a checkout has them beside it.
    units = package / "units" if (package / "units").is_dir() else package.parent / "units"
    source = units / ("user" if args.user else "system")
    files = {}
    for path in sorted(path for path in source.rglob("*") if path.suffix in (".service", ".slice", ".conf")):
        text = path.read_text().replace("ExecStart=governor serve\n", _start_lines(args))
        if args.all_users and path.name == "governor.service":
            text = text.replace("[Install]\n", (units / "all-users.conf").read_text() + "\n[Install]\n")
        files[_destination(args) / path.relative_to(source)] = _stamp(text) + text
    if not files:
        raise SandboxNotAvailable(f"This installation of Governor has no units in {source}. Install it again.")
    return files


def _destination(args: argparse.Namespace) -> Path:
    if not args.user:
        return Path("/run/systemd/system" if args.runtime else "/etc/systemd/system")
    base = os.environ.get("XDG_RUNTIME_DIR" if args.runtime else "XDG_CONFIG_HOME", "")
    if not os.path.isabs(base):
        base = f"/run/user/{os.geteuid()}" if args.runtime else os.path.expanduser("~/.config")
    return Path(base, "systemd/user")


def _start_lines(args: argparse.Namespace) -> str:
    """Return the unit's lines that start this very interpreter, on the state folder that this user's runs write to."""
    address = format_address(*parse_address(args.listen))
    # ":" turns $VARIABLES off, and -P keeps the working folder off the import path.
    lines = f"ExecStart={_quoted(':', sys.executable)} -P -m governor serve --listen {address}"
    lines += " --all-users\n" if args.all_users else "\n"
    if folder := _own_state_dir(args):
        lines += f"Environment={_quoted('GOVERNOR_STATE_DIR=', folder)}\n"
        lines += "" if args.user else f"ReadWritePaths={_quoted('', folder)}\n"
    return lines


def _own_state_dir(args: argparse.Namespace) -> str | None:
    """Return the state folder if a variable moves it. The unit must then name it, as it won't get these variables."""
    moved = os.environ.get("GOVERNOR_STATE_DIR") or (args.user and os.environ.get("XDG_STATE_HOME"))
    return state_dir() if moved else None


def _quoted(prefix: str, path: str) -> str:
    if re.search(r"""["'\\]""", path) or not path.isprintable():
        raise SandboxNotAvailable(f"systemd takes no quote, backslash or control character in {path!r}. Move it.")
    return f'"{prefix}{path.replace("%", "%%")}"'


def _stamp(text: str) -> str:
    return f"# Written by `governor install` ({zlib.crc32(text.encode()):08x}). Make changes with `systemctl edit`.\n"


def _content(path: Path) -> str | None:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return None


def _is_as_written(path: Path) -> bool:
    first, newline, rest = (_content(path) or "").partition("\n")
    return not path.is_symlink() and first + newline == _stamp(rest)


def _write_all(files: dict[Path, str]) -> None:
    """Write the files as drafts, and put them in place only once all of them are written."""
    drafts = {path: path.with_name(f".{path.name}.new") for path in files}
    umask = os.umask(0o022)
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_text(files[path], "utf-8")
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        os.umask(umask)
        for draft in filter(os.path.lexists, drafts.values()):
            draft.unlink()


def _reload(systemctl: list[str]) -> None:
    """Have systemd read the units. A failure only warns, since systemd may not be running, as in an image build."""
    try:
        reload = subprocess.run([*systemctl, "daemon-reload"], capture_output=True, text=True, errors="replace")
        trouble = reload.returncode and (reload.stderr.strip() or f"exit code {reload.returncode}")
    except OSError as error:
        trouble = f"systemctl: {error.strerror}"
    if trouble:
        complain(
            f"systemd has not read the units ({trouble}). Where it runs, use `{' '.join(systemctl)} daemon-reload`."
        )
