"""A user's terminal: a shell in a tmux of the test's own."""

import subprocess
import time

_PATIENCE_S = 180  # Only a failing test waits this long.
_RETRY_S = 3
SHELL_PROMPT = "user-shell$"


class Terminal:
    def __init__(self, socket, folder, env):
        self._tmux = ["tmux", "-u", "-S", str(socket), "-f", "/dev/null"]
        shell = ["env", f"PS1={SHELL_PROMPT} ", "bash", "--norc", "--noprofile"]
        subprocess.run([*self._tmux, "new", "-d", "-x", "150", "-y", "60", "-c", folder, *shell], env=env, check=True)

    def screen(self):
        return subprocess.check_output([*self._tmux, "capture-pane", "-p", "-J"], text=True).rstrip()

    def press(self, *keys):
        subprocess.run([*self._tmux, "send-keys", *keys], check=True)

    def type(self, text):
        self.press("-l", text)

    def is_at_shell(self):
        """A program that was suspended may have left text beside and below the prompt."""
        asking = [*self._tmux, "display", "-p", "#{cursor_x} #{cursor_y}", ";", "capture-pane", "-p"]
        cursor, *lines = subprocess.check_output(asking, text=True).split("\n")
        column, row = map(int, cursor.split())
        return lines[row][:column].rstrip().endswith(SHELL_PROMPT)

    def run(self, line):
        self.wait(self.is_at_shell, "the shell's prompt")
        self.type(f"clear; {line}")
        self.wait(lambda: not self.is_at_shell(), "the typed line")
        self.press("Enter")

    def wait(self, condition, what, retry=None):
        """A program drops keys that come while it starts or redraws, so `retry` types again, as a user would."""
        deadline = time.monotonic() + _PATIENCE_S
        tried_at = None
        while not condition():
            assert time.monotonic() < deadline, f"Waited in vain for {what}. The screen:\n{self.screen()}"
            if retry and (tried_at is None or time.monotonic() - tried_at > _RETRY_S):
                retry()
                tried_at = time.monotonic()
            time.sleep(0.1)

    def expect(self, text, retry=None):
        self.wait(lambda: text in self.screen(), repr(text), retry)

    def close(self):
        subprocess.run([*self._tmux, "kill-server"], check=False)
