"""The file of `--result`, in a folder that the agent can write."""

import json

import pytest
from support.callers import GOVERNOR, call

from governor import SANDBOX_WORKSPACE, Sandbox

pytestmark = pytest.mark.native


@pytest.fixture(params=["run", "exec"])
def attend(request, tmp_path):
    (checkout := tmp_path / "checkout/out").mkdir(parents=True)
    (tmp_path / "result").write_text("precious")

    def attend(line):
        return call([*GOVERNOR, *words, "--result", "out/result", "--", "sh", "-c", line], cwd=checkout.parent)

    if request.param == "run":
        words = ["run", "--profile", "workspace", "--rw", "."]
        yield attend
    else:
        with Sandbox(SANDBOX_WORKSPACE.with_binds(rw=[checkout.parent])) as box:
            words = ["exec", box.id]
            yield attend
    assert (tmp_path / "result").read_text() == "precious"


@pytest.mark.parametrize("line", ["ln -s ../../result out/result", "mkfifo out/result"])
def test_the_result_takes_the_place_of_what_the_agent_put_there(attend, tmp_path, line):
    assert attend(f"{line} && exit 3").returncode == 3
    assert json.loads((tmp_path / "checkout/out/result").read_text())["exit_code"] == 3


def test_a_folder_that_became_a_link_is_not_followed_by_this_run_or_the_next(attend):
    assert attend("rmdir out; ln -s .. out").returncode == 125
    done = attend("echo ran")
    assert (done.returncode, done.stdout) == (125, "") and "is a link in a writable bind" in done.stderr
