"""However a caller hands a secret's value to an agent, the agent gets the stand-in."""

import asyncio
import gzip
import pickle
from subprocess import PIPE
from urllib.parse import quote

import pytest
from support import callers

import governor
from governor import AsyncSandbox, Sandbox, SandboxPolicyError
from governor.batch import run_batch

VALUE = "real/value+of-the-key="
STAND_IN = b"stand-in-for-KEY-kept-by-governor"
POLICY = governor.SANDBOX_WORKSPACE.replace(secrets={"KEY": ["allowed.test"]}, wall_seconds=120)


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("KEY", VALUE)


def written(box, text):
    box.write("file", text)
    return box.read("file")


def communicated(box, text):
    with box.start(["cat"], stdin=PIPE) as process:
        return process.communicate(text.encode()).stdout


WAYS = {
    "write": written,
    "stdin": lambda box, text: box.run(["cat"], stdin=text.encode()).stdout,
    "communicate": communicated,
    "shell": lambda box, text: box.shell().run(f"printf %s {text}").stdout,
    "a shell's stdin": lambda box, text: box.shell().run("cat", stdin=text).stdout,
    "a long command": lambda box, text: box.run(f": {'x' * 140_000}; printf %s {text}").stdout,
    "a variable": lambda box, text: box.run("printf %s $COPY", extra_env={"COPY": text}).stdout,
    "escaped": lambda box, text: box.run("printf %s $COPY", extra_env={"COPY": quote(text, safe="")}).stdout,
}


def through_every_way(box, text):
    return {name: way(box, text) for name, way in WAYS.items()}


def test_every_way_in_gives_the_stand_in_whoever_knows_the_value(monkeypatch):
    wanted = dict.fromkeys(WAYS, STAND_IN)
    with Sandbox(POLICY) as box:
        assert through_every_way(box, "other-text") == dict.fromkeys(WAYS, b"other-text")
        assert through_every_way(box, VALUE) == wanted
        monkeypatch.delenv("KEY")
        with Sandbox.attach(box.id) as attached:
            assert through_every_way(attached, VALUE) == wanted
            attached.set_secret("KEY", "set/by-another")
        assert through_every_way(box, "set/by-another") == wanted
        monkeypatch.setenv("KEY", "changed/on-the-host")
        assert through_every_way(box, "changed/on-the-host") == wanted


@pytest.mark.parametrize("policy", [POLICY, POLICY.replace(secrets={})], ids=["with the secret", "without it"])
def test_a_fork_gets_the_stand_in(policy):
    with Sandbox(POLICY, extra_env={"FIRST": VALUE}) as box, box.fork(policy=policy) as fork:
        assert through_every_way(fork, VALUE) == dict.fromkeys(WAYS, STAND_IN)
        assert fork.run("printf %s $FIRST").stdout == STAND_IN


def test_asyncio_gets_the_stand_in():
    async def main():
        async with AsyncSandbox(POLICY) as box:
            await box.write("file", VALUE)
            results = [await box.run("cat file"), await box.shell().run(f"printf %s {VALUE}")]
            async with await box.start(["cat"], stdin=PIPE) as process:
                results.append(await process.communicate(VALUE))
        return [*results, await governor.run_sandboxed_async(["cat"], POLICY, stdin=VALUE.encode())]

    assert [result.stdout for result in asyncio.run(main())] == [STAND_IN] * 4


def test_a_one_off_run_gets_the_stand_in():
    url = {"URL": f"https://me:{quote(VALUE, safe='')}@allowed.test"}
    result = governor.run_sandboxed(["sh", "-c", "cat; printf %s $URL"], POLICY, stdin=VALUE.encode(), extra_env=url)
    assert result.stdout == b"%shttps://me:%s@allowed.test" % (STAND_IN, STAND_IN)
    with governor.SandboxedProcess(["cat"], POLICY, stdin=PIPE) as process:
        assert process.communicate(VALUE).stdout == STAND_IN


def test_a_value_is_found_anywhere_in_a_large_file():
    text = (VALUE + "\n") * 100_000
    with Sandbox(POLICY) as box:
        assert written(box, text) == (STAND_IN + b"\n") * 100_000


def test_binary_data_that_holds_the_value_is_refused_and_other_binary_data_passes():
    binary, harmless = pickle.dumps({"key": VALUE}), gzip.compress(b"other-text")
    with Sandbox(POLICY) as box, box.start(["cat"], stdin=PIPE) as process:
        assert written(box, harmless) == harmless
        for attempt in (
            lambda: box.write("file", binary),
            lambda: box.run("cat >file", stdin=binary),
            lambda: process.communicate(binary),
            lambda: governor.run_sandboxed(["cat"], POLICY, stdin=binary),
        ):
            with pytest.raises(SandboxPolicyError, match="holds a secret's value and is not UTF-8 text") as raised:
                attempt()
            assert VALUE not in str(raised.value)
        assert box.read("file") == process.communicate(harmless).stdout == harmless


def test_a_jobs_files_get_the_stand_in():
    jobs = [
        {"id": "text", "argv": ["cat", "settings", "-"], "files": {"settings": VALUE}, "stdin": VALUE},
        {"id": "binary", "argv": ["cat", "settings"], "files": {"settings": pickle.dumps(VALUE)}},
    ]
    records = {record["id"]: record for record in run_batch(jobs, POLICY)}
    assert records["text"]["stdout"].encode() == STAND_IN * 2
    assert "The file settings holds a secret's value" in records["binary"]["message"]


def test_exec_passes_on_the_stand_in_after_the_hosts_value_has_changed(monkeypatch):
    with Sandbox(POLICY) as box:
        monkeypatch.setenv("KEY", "changed-on-the-host")
        monkeypatch.setenv("COPY", "changed-on-the-host")
        command = [*callers.GOVERNOR, "exec", box.id, "--env", "KEY", "--env", "COPY", "--", "printenv", "KEY", "COPY"]
        assert callers.words(command) == [STAND_IN.decode()] * 2
        assert box.run("printf %s $KEY", extra_env={"KEY": "a-value-that-nobody-knew"}).stdout == STAND_IN


def test_the_history_has_no_part_of_a_value_at_which_a_command_is_cut(tmp_path, monkeypatch):
    monkeypatch.setenv("GOVERNOR_STATE_DIR", str(tmp_path))
    with Sandbox(POLICY) as box:
        box.run(f": {'x' * 985} {VALUE}")
    history = "".join(path.read_text() for path in tmp_path.glob("history/*.jsonl"))
    assert "xxx stand-in" in history and VALUE[:8] not in history
