"""LangChain's standard suite for a sandbox, and whole agent runs."""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from deepagents import create_deep_agent
from langchain_tests.integration_tests import sandboxes
from support.programs import survivors
from support.waiting import until

from frameworks.scripted import for_deepagents
from frameworks.troubles import FLOOD, HANG, SMALL, command, keeper_dies_during_hang, limits, recorded
from governor import SANDBOX_WORKSPACE, SandboxKilled
from governor.adapters.deepagents import GovernorSandbox

# These ask for the opposite of what deepagents 0.7 documents, and of what its tools tell the model.
_RELATIVE = "it expects relative paths from glob, and deepagents promises absolute ones"
EXPECTED_FAILURES = {
    "test_glob": _RELATIVE,
    "test_glob_basic_pattern": _RELATIVE,
    "test_glob_hidden_files_explicitly": _RELATIVE,
    "test_glob_with_character_class": _RELATIVE,
    "test_glob_with_question_mark": _RELATIVE,
    "test_glob_with_directories": "it expects folders from glob, and deepagents promises only files",
    "test_write_existing_file_fails": "it expects an error, and deepagents promises to replace the file",
}


@pytest.mark.anyio
class TestStandard(sandboxes.SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    @classmethod
    def sandbox(cls):
        # Two of its tests call `python`, which Debian has only in a venv.
        path = f"{os.path.dirname(sys.executable)}:/usr/bin:/bin"
        with GovernorSandbox(SANDBOX_WORKSPACE.with_python(), extra_env={"PATH": path}) as backend:
            yield backend

    @pytest.fixture(autouse=True)
    def _expected_failure(self, request):
        if reason := EXPECTED_FAILURES.get(request.node.originalname):
            request.applymarker(pytest.mark.xfail(reason=reason, raises=AssertionError, strict=True))


@pytest.fixture
def small():
    with GovernorSandbox(SMALL) as backend:
        yield backend


def replies(backend, *calls, name=None):
    """A string is a command to execute."""
    model = for_deepagents(*(("execute", {"command": call}) if isinstance(call, str) else call for call in calls))
    state = create_deep_agent(model, backend=backend, name=name).invoke({"messages": "Go."})
    return [message.text for message in state["messages"] if message.type == "tool"]


def test_glob_and_write_do_what_deepagents_documents(small):
    assert small.execute("mkdir -p /tmp/g/folder; cd /tmp/g; touch a1.txt b2.txt c.py .hidden").exit_code == 0
    texts = ["a1.txt", "b2.txt"]
    found = {"*": [*texts, "c.py"], "*.txt": texts, "??.txt": texts, "[ac]*.txt": texts[:1], ".*": [".hidden"]}
    for pattern, names in found.items():
        paths = sorted(match["path"] for match in small.glob(pattern, "/tmp/g").matches)
        assert paths == [f"/tmp/g/{name}" for name in names]
    assert small.write("/tmp/g/c.py", "new").error is None
    assert small.execute("cat /tmp/g/c.py").output == "new"


def test_an_agents_tools_share_the_sandbox_under_its_own_name(small):
    write = ("write_file", {"file_path": "/tmp/note", "content": "remember"})
    assert replies(small, write, "cat /tmp/note", name="deep-one")[1].startswith("remember")
    assert {record["sandbox"] for record in recorded("deep-one")} == {small.id}


@limits
def test_the_verdict_reaches_the_model(small, trouble, words, control):
    told, quiet = replies(small, trouble, control)
    assert words in told and "failed with exit code" in told
    assert "succeeded" in quiet and "governor" not in quiet


def test_a_timeout_and_a_flood_take_the_frameworks_form(small):
    timed_out = small.execute(HANG, timeout=2)
    assert timed_out.exit_code == 124
    assert timed_out.output.startswith("waiting\n[governor]") and "timed out" in timed_out.output
    assert small.execute(FLOOD).truncated


@pytest.mark.parametrize("timeout", [0, 1000])
def test_the_models_timeout_cannot_raise_the_policys(timeout):
    with GovernorSandbox(SMALL.replace(wall_seconds=1)) as backend:
        assert "exit code 124" in replies(backend, ("execute", {"command": HANG, "timeout": timeout}))[0]


def test_news_of_a_background_process_skips_the_file_tools_and_reaches_the_next_command(small):
    small.write("/tmp/note", "remember")
    small.execute(f"mkfifo /tmp/go; {command('read hog 300 sleep 60')} <>/tmp/go >/dev/null 2>&1 &")
    until(survivors)
    small.execute("(sleep 0.5; echo >/tmp/go) &")
    until(lambda: not survivors())
    assert small.read("/tmp/note").file_data["content"] == "remember"
    assert "memory" in small.execute("true").output
    assert small.execute("true").output == ""


def test_a_lost_run_is_an_exception_and_no_reply(small):
    with keeper_dies_during_hang(), pytest.raises(SandboxKilled) as lost:
        replies(small, HANG)
    assert lost.value.result.retryable


def test_one_files_failure_does_not_stop_the_others(small):
    files = [("/usr/new", b""), ("/tmp", b""), ("/tmp/a\0", b""), ("/tmp/good", b"1")]
    assert [each.error for each in small.upload_files(files)] == [
        "permission_denied",
        "is_directory",
        "invalid_path",
        None,
    ]


@pytest.mark.parametrize("isolation", ["bubblewrap", "landlock"])
def test_long_output_and_history_are_offloaded_and_can_be_read_back(isolation):
    with GovernorSandbox(SANDBOX_WORKSPACE.replace(use_bubblewrap=isolation == "bubblewrap")) as backend:
        (reply,) = replies(backend, "seq 300000")
        assert len(reply) < 10_000
        (entry,) = backend.ls("/large_tool_results").entries
        assert entry["path"] in reply and "299999" in backend.read(entry["path"], offset=299_990).file_data["content"]
        assert [match["path"] for match in backend.grep("299999", "/large_tool_results/").matches] == [entry["path"]]
        assert backend.execute(f"grep -c 299999 {entry['path']}").output == "1\n"
        path, long = "/conversation_history/one.md", "said\n" * 50_000
        assert backend.write(path, long).path == path and backend.edit(path, long, long + "more").error is None
        assert backend.download_files([path])[0].content == (long + "more").encode()


def test_async_calls_take_no_thread_and_end_when_cancelled(small):
    async def main():
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(1))
        meeting = "touch /tmp/met-$$; until set -- /tmp/met-*; [ $# = 13 ]; do sleep 0.2; done"
        with GovernorSandbox() as roomy:
            met = await asyncio.gather(*(roomy.aexecute(meeting, timeout=60) for _ in range(13)))
        assert [one.exit_code for one in met] == [0] * 13
        call = asyncio.create_task(small.aexecute("touch /tmp/begun; exec sleep 60"))
        while (await small.aexecute("test -e /tmp/begun && pgrep -x sleep")).exit_code:
            pass
        call.cancel()
        await asyncio.wait([call])
        assert (await small.aexecute("pgrep -x sleep")).exit_code == 1

    asyncio.run(main())


def test_the_file_tools_write_a_secrets_stand_in(monkeypatch):
    monkeypatch.setenv("KEY", "the-real-value")
    with GovernorSandbox(SANDBOX_WORKSPACE.replace(secrets={"KEY": ["api.example.test"]})) as backend:
        backend.write("/tmp/settings", "the-real-value second third")
        backend.edit("/tmp/settings", "second", "the-real-value")
        asyncio.run(backend.aedit("/tmp/settings", "third", "the-real-value"))
        assert backend.sandbox.read("/tmp/settings").split() == [b"stand-in-for-KEY-kept-by-governor"] * 3
        (refused,) = backend.upload_files([("/tmp/binary", b"\0the-real-value")])
        assert "holds a secret's value" in refused.error
