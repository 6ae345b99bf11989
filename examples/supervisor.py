"""A supervisor that keeps one agent alive, speaks JSON lines with it, and changes its limits as it goes."""

import json
import subprocess
import sys

from governor import SANDBOX_DEFAULT, SandboxedProcess

AGENT = """
import json, sys, time
cache = []
for line in sys.stdin:
    cache.append(b"x" * (json.loads(line)["load_mib"] << 20))
    time.sleep(0.5)
    print(json.dumps({"cached_mib": sum(map(len, cache)) >> 20}), flush=True)
"""


def ask(agent, request):
    """The agent's reply, or None if it has died."""
    agent.stdin.write(json.dumps(request).encode() + b"\n")
    agent.stdin.flush()
    line = agent.stdout.readline()
    return json.loads(line) if line else None


policy = SANDBOX_DEFAULT.replace(memory_bytes=64 << 20, wall_seconds=None)
with SandboxedProcess(
    [sys.executable, "-c", AGENT],
    policy,
    stdin=subprocess.PIPE,
    stderr=None,
    agent="cache",
    on_event=lambda event: print("event:", event),
) as agent:
    print("reply:", ask(agent, {"load_mib": 20}))

    agent.pause()  # while a person looks at its plan, say
    print("peak so far:", agent.usage().memory_peak_bytes)
    agent.update(memory_bytes=128 << 20)
    agent.resume()
    print("reply:", ask(agent, {"load_mib": 60}))

    print("reply:", ask(agent, {"load_mib": 200}))
    print("verdict:", agent.wait().message)
