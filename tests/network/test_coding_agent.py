"""mini-swe-agent's own command, under the profile of the guide "Let an agent work on your checkout"."""

import os
import re
import subprocess
import sys

from support.callers import GOVERNOR, call
from support.host import CHECKOUT
from support.manual import blocks

VENV = CHECKOUT / "build/frameworks"
KEY = "sk-" + os.urandom(20).hex()
COMMANDS = [
    "env; cat .env",
    f"{sys.executable} -m pip install -q --target vendor -i https://packages.example.com/simple greeting",
    "echo fixed >notes.txt && git add -A notes.txt vendor/greeting.py && git commit -qm 'Fix the notes'",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT",
]


def test_an_agent_edits_installs_and_commits_and_the_user_applies_it(internet, files, trust, tmp_path):
    home, project = tmp_path / "home", tmp_path / "home/project"
    for folder in (project, home / "agent", home / ".config/governor"):
        folder.mkdir(parents=True)
    (home / ".config/governor/config.toml").write_text(blocks(CHECKOUT / "docs/config.md", "toml")[2])
    (home / ".gitconfig").write_text("[user]\nname = Owner\nemail = owner@example.com\n")
    env = {"HOME": str(home), "XDG_CONFIG_HOME": "", "GOVERNOR_STORE_DIR": str(tmp_path / "store")}
    env |= {"OPENAI_API_KEY": KEY} | dict.fromkeys((*trust, "PIP_CERT"), str(internet.ca_file))

    def shell(script):
        return subprocess.check_output(script, shell=True, cwd=project, env=os.environ | env, text=True)

    def governor(*arguments):
        done = call([*GOVERNOR, *arguments], cwd=project, env=env)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    shell("git init -q && echo broken >notes.txt && git add . && git commit -qm First && echo hidden-word >.env")
    internet.commands += COMMANDS
    flags = ["--python", VENV / "bin/python", "--python", sys.executable]
    agent = [
        VENV / "bin/mini",
        "--yolo",
        "--exit-immediately",
        "--model",
        "openai/scripted",
        "--task",
        "Fix the notes.",
    ]
    done = governor("run", "--profile", "agent", *flags, "--", *agent)

    assert internet.commands == [] and f"Bearer {KEY}" in internet.seen[-1].values()
    assert "OPENAI_API_KEY=" in internet.prompts[-1]
    assert not any(word in text for word in (KEY, "hidden-word") for text in (*internet.prompts, done.stdout))
    assert shell("cat notes.txt; git status --short") == "broken\n?? .env\n"
    run_id = re.search(r"governor diff (\w+)", done.stderr)[1]
    assert "+fixed" in (patch := governor("diff", run_id).stdout) and "vendor/greeting.py" in patch
    governor("apply", run_id)
    assert (
        shell("git log -1 --format='%an: %s'; cat notes.txt vendor/greeting.py") == "Owner: Fix the notes\nfixed\nhello"
    )
    governor("discard", run_id)
