"""A working day with each real agent, as the checkout guide tells it. `tests/agents/run` installs and runs them."""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import pytest
from support import insides
from support.callers import GOVERNOR
from support.checkouts import sh
from support.host import CHECKOUT
from support.views import make_files

from agents.model import OTHER_HOST, Turn
from agents.programs import AGENTS
from agents.terminal import Terminal

HOG = "python3 -c 'import time; held = bytes([1]) * (2 << 30); time.sleep(60)'"
SERVER = "setsid -f python3 -m http.server 8000 </dev/null >/dev/null 2>&1"
FETCH = f"curl -sS -m 20 https://{OTHER_HOST}/"


class User:
    """Someone with a checkout, a key, an agent from npm, two terminals and no config file."""

    def __init__(self, name, model, folder):
        self.name = name
        self.agent = AGENTS[name]
        self.model = model
        self.key = "sk-" + os.urandom(20).hex()
        self.home = make_files(folder / "me", {".gitconfig": "[user]\nname = Owner\nemail = owner@example.com\n"})
        self.checkout = make_files(self.home / "project", {"notes.txt": "broken\n", ".gitignore": ".env\n"})
        sh(self.checkout, "git init -q; git add .; git commit -qm First; echo hidden-word >.env")
        programs = (
            Path(sys.executable).parent,
            CHECKOUT / "build/agents" / name / "bin",
            CHECKOUT / "build/agents/bin",
        )
        self.env = {
            "HOME": str(self.home),
            "PATH": ":".join(map(str, (*programs, "/usr/bin", "/bin"))),
            "LANG": "C.UTF-8",
            "GOVERNOR_STATE_DIR": str(folder / "state"),
            "SSL_CERT_FILE": str(model.ca_file),
            self.agent.key_variable: self.key,
        }
        self.terminal = Terminal(folder / "tmux", self.checkout, self.env)

    def governor(self, *words):
        """In the second terminal."""
        done = subprocess.run([*GOVERNOR, *words], cwd=self.checkout, env=self.env, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def states(self):
        return [run["state"] for run in json.loads(self.governor("ps", "--json"))]

    def start(self, flags="", agents_flags=""):
        """Returns the set-up screens that had to be answered."""
        self.terminal.run(f"governor run --profile {self.name} {flags} -- {self.agent.command} {agents_flags}")
        answered = []

        def screen_to_answer():
            # Gemini CLI starts again once the folder is trusted, and leaves that question on the screen.
            screen = self.terminal.screen().rpartition("is restarting")[2]
            return next((text for text in self.agent.set_up if text in screen), None)

        def is_ready():
            assert not self.terminal.is_at_shell(), self.terminal.screen()
            return self.agent.prompt in self.terminal.screen() and not screen_to_answer()

        def answer(text):
            keys = self.agent.set_up[text]
            self.terminal.wait(
                lambda: screen_to_answer() != text, "the next screen", lambda: self.terminal.press(*keys)
            )

        while True:
            self.terminal.wait(lambda: screen_to_answer() or is_ready(), "the agent's prompt")
            time.sleep(0.5)  # Some show their prompt for a moment before a question, or ignore a quick answer.
            text = screen_to_answer()
            if text:
                answered.append(text)
                answer(text)
            elif is_ready():
                return answered

    def say(self, text, is_done):
        terminal = self.terminal

        def type_afresh():
            terminal.press("C-u")
            terminal.type(text)

        def press_enter():
            time.sleep(0.3)  # An Enter that follows text at once counts as part of a paste.
            terminal.press("Enter")

        terminal.expect(text, retry=type_afresh)
        terminal.wait(is_done, f"the effect of {text!r}", retry=press_enter)

    def ask(self, prompt, command):
        """Have the model run a command. Returns all that the agent then sent it."""
        turn = Turn(prompt, command, answer=f"Finished-{os.urandom(3).hex()}")
        self.model.turn = turn
        self.say(prompt, lambda: turn.answer in self.terminal.screen())
        return turn.conversation

    def quit(self):
        self.say(self.agent.quit, self.terminal.is_at_shell)
        return self.terminal.screen()

    def leave(self):
        for run in json.loads(self.governor("ps", "--json")):
            with contextlib.suppress(AssertionError):
                self.governor("kill", run["run_id"])
        self.terminal.close()


@pytest.fixture(params=AGENTS)
def user(request, model):
    model.keys.clear()
    model.bodies.clear()
    folder = Path(tempfile.mkdtemp(prefix="governor-tests-", dir="/var/tmp"))
    user = User(request.param, model, folder)
    yield user
    user.leave()
    insides.remove_folder(folder)


@pytest.mark.timeout(1200)
def test_a_day_and_the_next_morning(user, model):
    terminal = user.terminal
    assert bool(user.start("--memory 1500M")) == bool(user.agent.set_up)

    # This comes first, since in Gemini CLI Ctrl-Z undoes typing for as long as there is any.
    terminal.wait(terminal.is_at_shell, "the shell after Ctrl-Z", retry=lambda: terminal.press(*user.agent.suspend))
    assert user.states() == ["paused"]
    terminal.run("fg")
    terminal.wait(lambda: user.states() == ["running"], "the run to go on")

    # It edits and commits, and starts a server. A second terminal sees both, and the checkout is as it was.
    look = f"env | grep API_KEY; cat .env {user.home}/.gitconfig"
    told = user.ask("Mend the notes", f"{look}; echo mended >notes.txt; git commit -qam Mend; {SERVER}")
    assert f"stand-in-for-{user.agent.key_variable}" in told
    assert "+mended" in user.governor("diff", "last")
    assert (user.checkout / "notes.txt").read_text() == "broken\n"
    port = int(user.governor("publish", "last", "8000"))
    terminal.wait(lambda: served(port) == b"mended\n", "the agent's server")

    assert "hog-status-137" in user.ask("Use too much memory", f"{HOG}; echo hog-status-$?")

    told = user.ask("Fetch a package", f"{FETCH}; echo fetch-failed-$(($? > 0))")
    assert "fetch-failed-1" in told and "a-package-arrived" not in told
    user.governor("set", "last", "--allow-host", OTHER_HOST)
    assert "a-package-arrived" in user.ask("Try that again", FETCH)

    farewell = user.quit()
    assert "It made 1 commit" in farewell and OTHER_HOST in farewell

    # The next morning it asks nothing, and has the files and the conversation.
    assert user.start("--from last", user.agent.resume_flags) == []
    told = user.ask("Go on", "echo $(cat notes.txt)-by-$(git log -1 --format=%an)")
    assert "mended-by-Owner" in told and "Mend the notes" in told
    user.quit()
    user.governor("apply", "last")
    assert (
        sh(user.checkout, "git log -1 --format=%s; git status -s; cat notes.txt .env") == "Mend\nmended\nhidden-word\n"
    )

    assert {re.sub("^Bearer ", "", key) for key in model.keys} == {user.key}
    assert not any(word in body for word in (user.key, "hidden-word") for body in model.bodies)
    assert subprocess.run(["grep", "-rqs", "-D", "skip", user.key, user.env["GOVERNOR_STATE_DIR"]]).returncode != 0


def served(port):
    try:
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/notes.txt", timeout=10) as reply:
            return reply.read()
    except OSError:
        return None
