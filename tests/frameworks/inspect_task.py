"""A small Inspect task, for the tests and the benchmark. Each sample adds up a file that its setup script extends."""

from inspect_ai import Task, task
from inspect_ai.dataset import Sample
from inspect_ai.scorer import match
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import bash

from frameworks.scripted import for_inspect

SAMPLES = 20


@task
def sums(sandbox="governor"):
    samples = [
        Sample("Add up numbers.txt.", target=str(n + 100), files={"numbers.txt": f"{n}\n"}, setup=_SETUP)
        for n in range(SAMPLES)
    ]
    commands = ["ls", "awk '{ sum += $1 } END { print sum }' numbers.txt > sum.txt", "cat sum.txt"]
    model = for_inspect(*(("bash", {"command": command}) for command in commands))
    return Task(samples, solver=[use_tools(bash(60)), generate()], scorer=match(), sandbox=sandbox, model=model)


_SETUP = "#!/bin/sh\necho 100 >> numbers.txt\n"
