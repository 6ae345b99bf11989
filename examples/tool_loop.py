"""A tool-call loop: the model's code runs under limits, and the verdict goes back to it as the tool's answer.

`scripted_model` stands in for a real one. It writes a wasteful program, and mends it on reading why it was killed.
"""

import sys

from governor import SANDBOX_DEFAULT, run_sandboxed

POLICY = SANDBOX_DEFAULT.replace(memory_bytes=64 << 20, wall_seconds=60, output_bytes=4000)


def python_tool(code):
    result = run_sandboxed([sys.executable, "-c", code], POLICY, agent="python-tool")
    output = (result.stdout + result.stderr).decode(errors="replace")
    return output if result.ok else f"{output}\n{result.message}".strip()


def scripted_model(transcript):
    if not transcript:
        return {"code": "print(sum(list(range(10**7))))"}
    if "out of memory" in transcript[-1]:
        return {"code": "print(sum(range(10**7)))"}
    return {"answer": transcript[-1].strip()}


transcript = []
for _ in range(5):
    turn = scripted_model(transcript)
    if "answer" in turn:
        print("answer:", turn["answer"])
        break
    transcript.append(python_tool(turn["code"]))
    print(f"model:  {turn['code']}\ntool:   {transcript[-1].strip()}")
