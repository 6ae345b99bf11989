import json
import os
import subprocess
import sys
import tempfile

import pytest


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    """The temporary folder that job folders go in."""
    folder = tmp_path / "scratch"
    folder.mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


class Command:
    """`governor batch` on a job file and a results file of its own."""

    def __init__(self, folder):
        self.jobs, self.out = folder / "jobs.jsonl", folder / "results.jsonl"
        self.started = []

    def write(self, jobs):
        self.jobs.write_text("".join(json.dumps(job) + "\n" for job in jobs))

    def argv(self, *flags):
        return [sys.executable, "-m", "governor", "batch", str(self.jobs), "--out", str(self.out), *map(str, flags)]

    def run(self, *flags, **options):
        return subprocess.run(self.argv(*flags), capture_output=True, text=True, timeout=200, **options)

    def start(self, *flags, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        self.started.append(subprocess.Popen(self.argv(*flags), start_new_session=True, **options))
        return self.started[-1]

    def results(self):
        """By id, having checked that each is there once."""
        records = [json.loads(line) for line in self.out.read_bytes().splitlines()]
        by_id = {record["id"]: record for record in records}
        assert len(by_id) == len(records)
        return by_id

    def stored(self):
        return self.out.read_bytes().count(b"\n") if os.path.exists(self.out) else 0


@pytest.fixture
def batch(tmp_path):
    command = Command(tmp_path)
    yield command
    for process in command.started:
        process.kill()
        process.communicate()
