"""What an operator sees and does, through the `governor` command and the history's documented files."""

import contextlib
import io
import json
import os
from pathlib import Path

import pytest

from governor.cli import main
from support import insides


def output_of(*words):
    """Run the command, which must succeed. It runs in this process, since Python is slow to start in a guest."""
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as output:
        # This lasts for the call, so that the command doesn't take the warnings of later tests from the log.
        insides.send_warnings_to_the_log(patch)
        status = main(list(map(str, words)))
    assert status == 0, f"governor {words} exited with {status}"
    return output.getvalue()


def json_of(*words):
    return json.loads(output_of(*words, "--json"))


def live_runs():
    """The runs and sandboxes that have a keeper, oldest first."""
    return [entry for entry in json_of("ps") if entry["state"] not in ("waiting", "lost")]


def status_of(run_id):
    (status,) = (entry for entry in live_runs() if entry["run_id"] == run_id)
    return status


def keeper_pid(run_id):
    return status_of(run_id)["keeper_pid"]


def waiters_for(pool_name):
    """Who waits in this pool's queue, the longest first."""
    return [entry for entry in json_of("ps") if entry["state"] == "waiting" and entry["pool"] == pool_name]


def pull(source, tag=None):
    tagging = ["--tag", tag] if tag else []
    output_of("image", "pull", source, *tagging)


def history_folder():
    return Path(os.environ["GOVERNOR_STATE_DIR"]) / "history"


def written_records():
    """The records in the history's files. `governor history` also lists lost runs that have no record yet."""
    records = []
    for path in sorted(history_folder().glob("*.jsonl"), key=lambda path: int(path.stem)):
        # What follows the last newline is still being written.
        whole_lines = path.read_bytes().split(b"\n")[:-1]
        records += map(json.loads, whole_lines)
    return records
