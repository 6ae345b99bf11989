"""The `governor` command. Each subcommand's module loads only when it is called.

A module has `add_arguments(parser, command)` and `run(args) -> exit status`.
"""

from __future__ import annotations

import gc
import os
import sys
from types import ModuleType

from governor._text.names import printable
from governor.errors import EXPECTED

# name: (module, what it does)
COMMANDS = {
    "run": ("run", "run a command inside limits"),
    "open": ("open", "open a sandbox that lasts for many commands, and print its id"),
    "exec": ("exec", "run a command in an open sandbox or in a live, isolated run"),
    "publish": ("publish", "open a way from the host to a port of a sandbox or a live, isolated run"),
    "diff": ("changes", "show what a sandbox, a run or a snapshot has changed in its --cow folders"),
    "apply": ("changes", "merge those changes into your files"),
    "branch": ("changes", "make those changes a new branch of your repository"),
    "undo": ("changes", "reverse the last apply in a folder"),
    "discard": ("changes", "drop those changes"),
    "snapshot": ("snapshots", "keep the files of an open sandbox or a live run as they are now"),
    "restore": ("snapshots", "put an open sandbox's files back as a snapshot has them"),
    "snapshots": ("snapshots", "list the snapshots, and the changes that were kept"),
    "image": ("image", "pull, build, list and remove images"),
    "home": ("home", "list and remove the lasting homes of agents"),
    "prune": ("snapshots", "free the room that the store of snapshots and images doesn't need"),
    "batch": ("batch", "run a file of jobs, here or on a Ray cluster"),
    "mcp": ("mcp", "serve a sandbox to an MCP client, on stdio"),
    "docker": ("docker", "serve Docker's API to a command, with sandboxes as its containers"),
    "doctor": ("doctor", "try each feature on this host, and say how to fix what is missing"),
    "ps": ("ps", "list the live runs"),
    "top": ("top", "watch the live runs"),
    "history": ("history", "list past runs, and sum up what they used"),
    "show": ("show", "show all that is known about one run"),
    "kill": ("control", "stop runs"),
    "pause": ("control", "freeze runs"),
    "resume": ("control", "let paused runs go on"),
    "set": ("set_limits", "change the limits of a live run"),
    "pool": ("pool", "list pools, and change, drain or open one"),
    "serve": ("serve", "serve metrics for Prometheus"),
    "install": ("install", "put the systemd units in place"),
}
_NEED_LINUX = ("open", "exec", "publish", "changes", "snapshots", "image", "home", "docker")
OWN_FAILURE = 125  # of `run` and `exec`, whose other statuses belong to the agent


def main(argv: list[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    if not words or words[0] not in COMMANDS:
        return _without_command(words)
    command = words[0]
    module_name, summary = COMMANDS[command]
    failure = OWN_FAILURE if command in ("run", "exec") else 1
    if sys.platform != "linux" and module_name in _NEED_LINUX:
        complain(f"{command} needs Linux, as a lasting sandbox does. Here, use `governor run`.")
        return failure
    if sys.platform == "win32" and command not in ("run", "batch", "doctor"):
        complain(f"{command} needs Linux or macOS: on Windows, runs leave no state for it to read.")
        return failure
    try:
        if command == "run" and sys.platform != "win32":
            from governor._client.keepers import warm_up

            warm_up(_backend_in(words))  # the helper boots while the imports below run
        module = _imported(module_name, is_own_process=argv is None)
        import argparse

        parser = argparse.ArgumentParser(
            prog=f"governor {command}",
            description=summary[0].upper() + summary[1:] + ".",
            allow_abbrev=False,
            # Given no width, argparse imports shutil to find one, whether or not it prints anything.
            formatter_class=lambda prog: argparse.HelpFormatter(prog, width=_help_width()),
        )
        module.add_arguments(parser, command)
        try:
            args = parser.parse_args(words[1:], argparse.Namespace(command=command))
        except SystemExit as stop:
            return 0 if not stop.code else OWN_FAILURE if failure == OWN_FAILURE else 2
        status = int(module.run(args))
        if sys.stdout is not None:
            sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains as it flushes at exit
        return 128 + 13
    except EXPECTED as error:
        complain(error)
        return failure
    except KeyboardInterrupt:
        return 128 + 2


def _imported(module_name: str, is_own_process: bool) -> ModuleType:
    """Imports make no garbage, yet looking for it, then and again at exit, would take a tenth of a short command."""
    if is_own_process:
        gc.disable()
    module: ModuleType = __import__(f"governor.cli.{module_name}", fromlist=["run"])
    if is_own_process:
        gc.freeze()
        gc.enable()
    return module


def complain(what: object) -> None:
    if isinstance(what, OSError) and what.strerror:
        what = what.strerror if what.filename is None else f"{printable(str(what.filename))}: {what.strerror}"
    print("governor:", "\n".join(map(printable, str(what).split("\n"))), file=sys.stderr)


def _backend_in(words: list[str]) -> str | None:
    """The backend that argparse will find. What follows `--` belongs to the agent."""
    named = None
    for before, word in zip(words, words[1:], strict=False):  # noqa: RUF007 - itertools would delay the warm-up
        if word == "--":
            break
        if before == "--backend" or word.startswith("--backend="):
            named = word.removeprefix("--backend=")
    return named


def _help_width() -> int:
    return max(40, os.get_terminal_size(1).columns - 2) if os.isatty(1) else 100


def _without_command(words: list[str]) -> int:
    if words[:1] == ["--version"]:
        from governor._version import VERSION

        print("governor", VERSION)
        return 0
    if words and words[0] not in ("-h", "--help", "help"):
        from difflib import get_close_matches

        near = get_close_matches(words[0], COMMANDS, n=1)
        hint = f"Did you mean {near[0]}?" if near else "To run a program: governor run -- PROGRAM"
        complain(f"there is no command {words[0]!r}. {hint}")
        return 2
    listing = "".join(f"  {name:<11}{summary}\n" for name, (_, summary) in COMMANDS.items())
    usage = f"usage: governor COMMAND [OPTIONS]\n\n{listing}\n`governor COMMAND --help` lists a command's options."
    print(usage, file=sys.stdout if words else sys.stderr)
    return 0 if words else 2
