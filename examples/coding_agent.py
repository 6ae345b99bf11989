"""A coding agent's hour in one sandbox, replayed from a script, with no model and no network.

It clones a repository, makes a venv, installs a wheel, starts a server and finds the tests failing. Its first fix leaks
memory, which ends that command alone. Its second passes against the same server, and is committed.
"""

import shlex
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from governor import SANDBOX_WORKSPACE, Sandbox

PROJECT = {
    ".gitignore": ".venv\n__pycache__\n",
    "catalogue/prices.json": '{"tea": 350, "scone": 275}\n',
    "shop.py": """\
import json
from urllib.request import urlopen

from cents import pretty


def total(*items):
    prices = json.load(urlopen("http://127.0.0.1:8000/prices.json"))
    return pretty(sum(prices[item] for item in set(items)))
""",
    "test_shop.py": """\
import unittest

from shop import total


class Total(unittest.TestCase):
    def test_an_item_counts_each_time(self):
        self.assertEqual(total("tea", "tea", "scone"), "9.75")
""",
}
WHEEL = {
    "cents.py": "def pretty(cents):\n    return f'{cents / 100:.2f}'\n",
    "cents-1.0.dist-info/METADATA": "Metadata-Version: 2.1\nName: cents\nVersion: 1.0\n",
    "cents-1.0.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    "cents-1.0.dist-info/RECORD": "",
}
# It would stop at 1 GiB, so that this example is safe even without its limit.
LEAKY_FIX = "[item for item, _ in [(items[0], b'x' * 2**20) for _ in range(1024)]]"
GIT = ["git", "-c", "user.name=agent", "-c", "user.email=agent@example.com", "-c", "commit.gpgsign=false"]


def prepare(given):
    """What a harness hands to the agent: a repository, and the wheels that it may install."""
    for name, text in PROJECT.items():
        (given / "shop" / name).parent.mkdir(parents=True, exist_ok=True)
        (given / "shop" / name).write_text(text)
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "Open the shop"]):
        subprocess.run([*GIT, *words], cwd=given / "shop", check=True, capture_output=True)
    with zipfile.ZipFile(given / "cents-1.0-py3-none-any.whl", "w") as wheel:
        for name, text in WHEEL.items():
            wheel.writestr(name, text)


def work(box, given):
    shell = box.shell()

    def bash(text):
        """The agent's tool. A model would get all of `for_model()`, of which this shows the end."""
        reply = shell.run(text, timeout="2m").for_model()
        print(f"$ {text}", *(f"  {line}" for line in reply.splitlines()[-3:] if line), sep="\n")

    def edit(path, old, new):
        box.write(path, box.read(path).decode().replace(old, new))
        print(f"edit {path}: {new}")

    bash(f"git clone -q {shlex.quote(str(given))}/shop && cd shop")
    bash(f"{shlex.quote(sys.executable)} -m venv .venv && source .venv/bin/activate")
    bash(f"pip install --no-index --find-links {shlex.quote(str(given))} cents")
    bash("python -m http.server --bind 127.0.0.1 --directory catalogue 8000 &")
    bash("for n in {1..300}; do (: </dev/tcp/127.0.0.1/8000) 2>/dev/null && break; sleep 0.1; done")
    bash("python -m unittest")
    edit("shop/shop.py", "set(items)", LEAKY_FIX)
    bash("python -m unittest")
    edit("shop/shop.py", LEAKY_FIX, "items")
    bash("python -m unittest")
    bash(shlex.join([*GIT, "commit", "-qam", "Count an item each time it is bought"]))


with tempfile.TemporaryDirectory() as folder:
    given, workspace = Path(folder, "given"), Path(folder, "workspace")
    prepare(given)
    workspace.mkdir()
    policy = SANDBOX_WORKSPACE.with_binds(ro=[given], rw=[workspace]).with_python(sys.executable)
    with Sandbox(policy.replace(memory_bytes="256M"), cwd=workspace, agent="coder") as box:
        work(box, given)
    print("On the host, after the sandbox has closed:", flush=True)
    subprocess.run(["git", "--no-pager", "log", "--format=  %s"], cwd=workspace / "shop", check=True)
