"""Each snippet of docs/frameworks.md runs, with a scripted model."""

import json
import sys
from pathlib import Path

import pytest
import yaml
from mcp import Client, StdioServerParameters
from minisweagent.environments import get_environment
from support.command import written_records
from support.host import CHECKOUT
from support.manual import blocks

from frameworks import scripted

PAGE = CHECKOUT / "docs/frameworks.md"
WORK = "echo 42 > answer.txt; cat answer.txt"
MODELS = {
    "inspect_ai": lambda: scripted.for_inspect(("bash", {"command": WORK})),
    "pydantic_ai": lambda: scripted.for_pydantic_ai(WORK),
    "deepagents": lambda: scripted.for_deepagents(("execute", {"command": WORK})),
    "minisweagent": lambda: scripted.for_mini_swe_agent(WORK),
}


def framework_of(code):
    return next(name for name in MODELS if f"from {name}" in code)


@pytest.mark.parametrize("code", blocks(PAGE, "python"), ids=framework_of)
def test_a_snippet_runs(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = len(written_records())
    exec(code, {"model": MODELS[framework_of(code)]()})
    assert any(WORK in record["command"] and record["ok"] for record in written_records()[before:])


def test_the_settings_for_mini_swe_agent_make_an_environment(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with get_environment(yaml.safe_load(blocks(PAGE, "yaml")[0])["environment"]) as environment:
        assert environment.execute({"command": WORK})["output"] == "42\n"
    assert Path(tmp_path, "answer.txt").read_text() == "42\n"


@pytest.mark.anyio
async def test_the_settings_for_an_mcp_client_start_a_server(tmp_path):
    text = blocks(PAGE, "json")[0].replace("/path/to/venv", sys.prefix).replace("/path/to/project", str(tmp_path))
    settings = json.loads(text)["mcpServers"]["governor"]
    async with Client(StdioServerParameters(**settings)) as client:
        await client.call_tool("run", {"command": WORK})
    assert Path(tmp_path, "answer.txt").read_text() == "42\n"
