"""A terminal for a command to run on, with someone typing at it."""

import os
import select
import subprocess
import termios

from support.callers import environment


class Terminal:
    def __init__(self):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.master, (24, 80))
        self.seen = b""
        self.process = None

    def start(self, argv, backend, **streams):
        streams = {"stdin": self.slave, "stdout": self.slave, "stderr": self.slave} | streams
        env = environment(backend, PS1="prompt> ", HISTFILE=os.devnull, TERM="dumb")
        self.process = subprocess.Popen(["setsid", "--ctty", *argv], env=env, **streams)

    def check_typing_resizing_and_ctrl_c(self, before_command, backend):
        line = """
            trap 'stty size' WINCH; trap 'echo interrupted; exit 7' INT
            stty size </dev/tty; read word; echo "got $word"
            while :; do sleep 0.1; done
        """
        settings = termios.tcgetattr(self.slave)
        self.start([*before_command, "--", "sh", "-c", line], backend)
        self.expect("24 80")
        self.type("it\r")
        self.expect("got it")
        termios.tcsetwinsize(self.master, (50, 132))
        self.expect("50 132")
        self.type("\x03")
        self.expect("interrupted")
        assert self.process.wait(60) == 7
        assert termios.tcgetattr(self.slave) == settings

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text):
        while text.encode() not in self.seen:
            assert select.select([self.master], [], [], 60)[0], f"no {text!r} in {self.seen!r}"
            self.seen += os.read(self.master, 4096)
        self.seen = self.seen.partition(text.encode())[2]
