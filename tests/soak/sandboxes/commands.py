"""Plain commands, each with its own verdict, by every way of running one."""

import asyncio
import signal
import threading

from support import callers
from support.programs import KIB, MIB, misbehave
from support.sandboxes import line

from governor import AsyncSandbox, Sandbox
from soak.sandboxes.tally import Mishap

FOREVER = "sleep 230"
# name: (weight, script, limits, outcome, exit code)
KINDS = {
    "success": (150, "say hello", {}, "exited", 0),
    "failure": (25, "exit 137", {}, "exited", 137),
    "crash": (12, "raise 11", {}, "signaled", -11),
    "daemon": (2, f"daemon {FOREVER}", {}, "exited", 0),
    "hog": (1, f"hog 96 {FOREVER}", {}, "memory", None),
    "borrower": (1, "hog 36 sleep 0.1", {}, "exited", 0),
    "own hog": (1, f"hog 24 {FOREVER}", {"memory_bytes": 12 * MIB}, "memory", None),
    "storm": (1, f"storm 12 {FOREVER}", {"nproc": 8}, "pids", None),
    "sleeper": (2, FOREVER, {"wall_seconds": 0.02}, "wall_time", None),
    "big file": (2, "files {scratch} 1 32", {"fsize_bytes": 16 * KIB}, "file_size", None),
}
WAYS = {"run": 90, "start": 3, "shell": 3, "attached": 2, "async": 2}


def run_one(visit):
    box = visit.box
    [kind] = visit.chance.choices(list(KINDS.values()), [weight for weight, *_ in KINDS.values()])
    [way] = visit.chance.choices(list(WAYS), list(WAYS.values()))
    _, script, limits, outcome, exit_code = kind
    if outcome == "file_size" and box.isolation != "bubblewrap" and visit.policy.bind_cow:
        return  # Its file would be a change that the plain folder lacks.
    script = script.format(scratch="/tmp" if box.isolation == "bubblewrap" else ".")
    visit.tally.count(f"commands by {way}")
    if way == "start":
        with box.start(misbehave(script), **limits) as handle:
            result = handle.communicate()
    elif way == "shell":
        result = visit.shell.run(f"exec {line(script)}", **limits)
    elif way == "attached":
        with Sandbox.attach(box.id) as attached:
            result = attached.run(misbehave(script), **limits)
    elif way == "async":
        result = asyncio.run(_run_async(box.id, misbehave(script), limits))
    else:
        result = box.run(misbehave(script), **limits)
    visit.tally.judge(result, outcome, exit_code)


def run_by_governor_exec(visit):
    done = callers.call([*callers.GOVERNOR, "exec", visit.box.id, "--", *misbehave("exit 3")])
    visit.tally.count_command()
    if done.returncode != 3:
        raise Mishap(f"exec gave {done}")


class Interrupter:
    """It interrupts a command of the main thread at a random moment, by Ctrl-C or by a signal handler that raises."""

    def __init__(self):
        self._error_type = None
        signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
        signal.signal(signal.SIGALRM, self._on_alarm)

    def can_reach(self, visit):
        return threading.current_thread() is threading.main_thread()

    def interrupt(self, visit):
        try:
            self._error_type = visit.chance.choice([KeyboardInterrupt, TimeoutError])
            signal.setitimer(signal.ITIMER_REAL, 0.00001 + visit.chance.random() ** 3 * 0.02)
            visit.box.run(misbehave(FOREVER), timeout=5)
            self._error_type = None
        except (KeyboardInterrupt, TimeoutError) as error:
            visit.tally.count(f"interrupted by {type(error).__name__}")
        finally:
            self._error_type = None

    def _on_alarm(self, number, frame):
        if self._error_type is TimeoutError:
            raise TimeoutError("the handler's own")
        if self._error_type:
            signal.raise_signal(signal.SIGINT)


async def _run_async(box_id, argv, limits):
    async with await AsyncSandbox.attach(box_id) as box:
        return await box.run(argv, **limits)
