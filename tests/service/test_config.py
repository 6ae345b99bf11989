import json
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.callers import GOVERNOR
from support.programs import GIB, MIB

from governor import (
    SANDBOX_DEFAULT,
    SANDBOX_OFF,
    SANDBOX_STRICT,
    SANDBOX_WORKSPACE,
    SandboxPolicyError,
    config,
    load_config,
    run_sandboxed,
)
from governor.config import policy_with

SAMPLE = Path(__file__).parent / "samples/config-v1.toml"
SWITCHES = ("protect_git", "readonly_root", "as_owner", "use_landlock")
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("config") / "config.toml"

    def load(content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path)

    return load


@pytest.fixture
def places(tmp_path, monkeypatch):
    """The user's file and the system's, under a made-up HOME."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path / "system"))
    for name in ("XDG_CONFIG_HOME", "GOVERNOR_CONFIG"):
        monkeypatch.delenv(name, raising=False)
    files = tmp_path / ".config/governor/config.toml", tmp_path / "system/governor/config.toml"
    for file in files:
        file.parent.mkdir(parents=True)
    return files


def contents(loaded):
    keys = ("memory_bytes", "nproc", "cpu_cores", "max_running", "overcommit")
    return loaded.profiles, {name: [getattr(pool, key) for key in keys] for name, pool in loaded.pools.items()}


def test_a_file_of_version_1_opens():
    profiles, pools = contents(load_config(SAMPLE))
    tools = SANDBOX_STRICT.replace(memory_bytes=GIB, wall_seconds=5400)
    build = tools.replace(cpu_cores=1.5, nproc=256, cpu_seconds=None, bind_rw=["/srv/work"], kill_on=["memory", "pids"])
    built_in = {
        "default": SANDBOX_DEFAULT,
        "strict": SANDBOX_STRICT,
        "off": SANDBOX_OFF,
        "workspace": SANDBOX_WORKSPACE,
    }
    assert profiles == built_in | {"tools": tools, "build": build}
    assert pools == {"evals": [64 * GIB, 4096, None, 32, 1.5]}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_the_way_a_file_was_saved_makes_no_difference(load, encoding, newline):
    assert contents(load(SAMPLE.read_text().replace("\n", newline).encode(encoding))) == contents(load_config(SAMPLE))


@pytest.mark.parametrize("size", ['"1g"', '"1GiB"', '" 1 GB "', '"1024M"', '"1.0Gi"', "1073741824", "1_073_741_824"])
def test_every_spelling_of_a_size_is_the_same(load, size):
    assert load(f"profiles.a.memory_bytes = {size}").profile("a").memory_bytes == GIB


def test_a_profile_starts_from_the_default_and_may_extend_a_later_one(load):
    assert load('[profiles.a]\nextends = "b"\n[profiles.b]\nnproc = 5').profile("a") == SANDBOX_DEFAULT.replace(nproc=5)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("[profiles.a]\nmemroy_bytes = 1", "profile 'a': Unknown key 'memroy_bytes'. Did you mean 'memory_bytes'?"),
        ("[profiles.a]\ntimeout = 1", "Did you mean 'wall_seconds'?"),
        ("[profiles.a]\nextend = 'off'", "Did you mean 'extends'?"),
        ("[pools.p]\nmax_runing = 1", "pool 'p': Unknown key 'max_runing'. Did you mean 'max_running'?"),
        ("[profile.a]", "Did you mean 'profiles'?"),
        ("memory_bytes = 1", "belongs in a table"),
        ("[profiles]\nnproc = 1", "needs a name"),
        ("[[pools]]\nnproc = 1", "needs a name"),
        ("[profiles.a]\nextends = 'strcit'", "Did you mean 'strict'?"),
        ("[profiles.a]\nextends = 'b'\n[profiles.b]\nextends = 'a'", "circle: 'a' -> 'b' -> 'a'"),
        ("[profiles.a]\nextends = 'a'", "circle"),
        ("[profiles.strict]\nnproc = 1", "built in"),
        ("[profiles.a]\nmemory_bytes = '1,5G'", "memory_bytes: '1,5G' is not a size"),
        (
            "[profiles.a]\nmemory_bytes = 1G",
            "line 2: Expected newline or end of document after a statement at column 17",
        ),
        ("[profiles.a]\r\nuse_bubblewrap = True\r\n", "config.toml: line 2: Invalid value at column 18"),
        ("[profiles.a]\nnproc =\xa01", "config.toml: line 2: column 8 has a no-break space"),
        ("[profiles.a]\nnproc = true", "nproc must be a whole number"),
        ("[pools.p]\nnproc = -1", "pool 'p': nproc must be"),
        ("version = 2\nlater = 1", "reads version = 1, not 2"),
        (b"\n# caf\xe9", "config.toml: 'utf-8' codec can't decode byte 0xe9"),
    ],
)
def test_an_error_names_the_file_the_cause_and_the_fix(load, text, said):
    with pytest.raises(SandboxPolicyError, match=r"config\.toml: ") as raised:
        load(text)
    assert said in str(raised.value)


def test_an_unknown_name_suggests_the_near_one():
    with pytest.raises(SandboxPolicyError, match="Did you mean 'tools'"):
        load_config(SAMPLE).profile("tool")
    with pytest.raises(SandboxPolicyError, match="Did you mean 'evals'"):
        load_config(SAMPLE).pool("eval")


@pytest.mark.parametrize("path", ["/no/such/file.toml", "/", "/dev/zero", ""])
def test_a_named_file_that_is_no_config_file_is_an_error(path):
    with pytest.raises(SandboxPolicyError, match=r"can't be read|too big"):
        load_config(path)


def test_the_users_file_is_laid_over_the_systems(places, monkeypatch, tmp_path):
    own, system = places
    assert config._usual_paths() == [str(own), str(system), "/etc/governor/config.toml"]
    system.write_text("[profiles.a]\nnproc = 5\nnofile = 50\n[profiles.b]\nnproc = 6\n[pools.p]\nnproc = 9")
    own.write_text("[profiles.a]\nextends = 'a'\nnproc = 7\nbind_rw = ['~/work']")
    loaded = load_config()
    assert loaded.profile("a") == SANDBOX_DEFAULT.replace(nproc=7, nofile=50, bind_rw=[tmp_path / "work"])
    assert (loaded.profile("b").nproc, loaded.pool("p").nproc) == (6, 9)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "elsewhere"))
    assert load_config().profile("a").nproc == 5
    monkeypatch.setenv("GOVERNOR_CONFIG", str(SAMPLE))
    assert list(load_config().pools) == ["evals"]


def test_the_library_and_the_command_use_the_same_file(places, cli):
    places[0].write_text("[profiles.small]\nmemory_bytes = '48M'\n[pools.p]\nmemory_bytes = '1G'")
    assert run_sandboxed(["true"], load_config().profile("small"), pool="p").ok
    subprocess.run([*GOVERNOR, "run", "--profile", "small", "--pool", "p", "--", "true"], check=True)
    assert [(run["pool"], run["limits"]["memory_bytes"]) for run in cli("history", "--json").json] == [
        ("p", 48 * MIB)
    ] * 2


def test_every_newer_field_is_a_key(load, monkeypatch):
    monkeypatch.setenv("HOME", "/made/up")
    text = """
        [profiles.a]
        extends = "strict"
        bind_rw = ["~/repo"]
        bind_at = { "~/repo" = "/work" }
        hide = ["~/repo/**/.env"]
        stack_bytes = "64M"
        allow_hosts = ["example.com"]
        host_ports = [11434]
    """ + "".join(f"{name} = true\n" for name in SWITCHES)
    fields = dict.fromkeys(SWITCHES, True) | {
        "bind_rw": ["/made/up/repo"],
        "bind_at": {"/made/up/repo": "/work"},
        "hide": ["/made/up/repo/**/.env"],
        "stack_bytes": 64 * MIB,
        "allow_hosts": ["example.com"],
        "host_ports": [11434],
    }
    assert load(text).profile("a") == SANDBOX_STRICT.replace(**fields) == policy_with(SANDBOX_STRICT, fields)


def test_a_file_may_have_a_workspace_of_its_own(load):
    assert load("profiles.workspace.nproc = 5").profile("workspace") == SANDBOX_WORKSPACE.replace(nproc=5)
    adjusted = load("[profiles.workspace]\nextends = 'workspace'\nnproc = 5")
    assert adjusted.profile("workspace") == SANDBOX_WORKSPACE.replace(nproc=5)


def test_hide_adds_up(load):
    text = "[profiles.workspace]\nhide = ['/a']\n[profiles.b]\nextends = 'workspace'\nhide = ['/b']"
    assert policy_with(load(text).profile("b"), {"hide": ["/c"]}).hide == ("/a", "/b", "/c")


def test_keep_env_none_keeps_no_variable(load):
    assert load("profiles.a.keep_env = 'none'").profile("a").keep_env == ()


def test_fields_from_json_take_units_and_null():
    fields = {"memory_bytes": "64M", "wall_seconds": None, "nproc": "none", "cpu_cores": "0.5"}
    changed = SANDBOX_DEFAULT.replace(memory_bytes=64 * MIB, wall_seconds=None, nproc=None, cpu_cores=0.5)
    assert policy_with(SANDBOX_DEFAULT, fields) == changed


@seeded
@given(st.integers(1, 1 << 20), st.sampled_from(list(enumerate("KMGT", 1))), st.sampled_from(["", "B", "iB", "b"]))
def test_any_size_reads_as_its_number_of_bytes(load, number, unit, suffix):
    loaded = load(f'profiles.a.write_bytes = "{number}{unit[1]}{suffix}"')
    assert loaded.profile("a").write_bytes == number * 1024 ** unit[0]


VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text("019.eGms /~\0²-") | st.sampled_from(["a", "b", "none"]),
    lambda inner: st.lists(inner, max_size=2),
    max_leaves=3,
)
KEYS = st.sampled_from([*vars(SANDBOX_OFF), "extends", "max_running", "overcommit"])
LINES = st.builds(
    lambda table, key, value: f"{table}.{key} = {json.dumps(value)}",
    st.sampled_from(["profiles.a", "profiles.b", "pools.a"]),
    KEYS,
    VALUES,
)
DAMAGED = st.builds(
    lambda at, cut, put: SAMPLE.read_bytes()[:at] + put + SAMPLE.read_bytes()[at + cut :],
    st.integers(0, 330),
    st.integers(0, 5),
    st.binary(max_size=3),
)


@seeded
@given(st.lists(LINES, max_size=3).map("\n".join) | DAMAGED)
def test_any_file_loads_or_gives_a_policy_error(load, content):
    try:
        assert load(content).profile("strict") == SANDBOX_STRICT
    except SandboxPolicyError as error:
        assert "config.toml: " in str(error)
