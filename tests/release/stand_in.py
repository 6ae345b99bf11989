"""A keeper of an earlier release, played from its samples: python stand_in.py SAMPLES STATE_FOLDER

It holds the recorded file as that keeper did, gives the recorded answers, and prints each request. As that keeper did,
it hangs up on a request for another run. It imports nothing of Governor's, so it can't follow a change there.
"""

import fcntl
import json
import marshal
import os
import socket
import sys
from pathlib import Path


def framed(message):
    body = marshal.dumps(message, 4)
    return len(body).to_bytes(4, "little") + body


def receive(stream):
    length = stream.read(4)
    return length + stream.read(int.from_bytes(length, "little"))


def with_own_pids(value):
    """The recorded pids may be any process's by now, and a command could signal them."""
    if isinstance(value, tuple):
        return tuple(map(with_own_pids, value))
    return (
        value | dict.fromkeys(value.keys() & {"pid", "keeper_pid"}, os.getpid()) if isinstance(value, dict) else value
    )


def main(samples, state):
    description = with_own_pids(marshal.loads((samples / "live.run").read_bytes()[4:]))
    answers = json.loads((samples / "live.json").read_text())
    answers["kill"] = answers["terminate"]
    os.makedirs(state / "live", 0o700)
    os.chdir(state / "live")
    name = os.urandom(8).hex()
    with open(f"{name}.run", "wb", buffering=0) as file, socket.socket(socket.AF_UNIX) as listener:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.write(framed(description))
        listener.bind(f"{name}.sock")
        listener.listen()
        print(description["run_id"], flush=True)
        while True:
            with listener.accept()[0] as connection, connection.makefile("rb") as stream:
                if not (request := receive(stream)):
                    continue
                verb, run_id, argument = marshal.loads(request[4:])
                if run_id != description["run_id"]:
                    continue
                print(json.dumps([verb, argument]), flush=True)
                if is_last := verb in ("terminate", "kill"):
                    os.unlink(f"{name}.sock")
                    os.unlink(f"{name}.run")
                connection.sendall(framed(with_own_pids(marshal.loads(bytes.fromhex(answers[verb])[4:]))))
                if is_last:
                    return


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
