"""A profile's relative paths and its variables."""

import pytest
from support.callers import GOVERNOR, call

from governor import SandboxPolicyError, load_config

PROFILES = """
[profiles.here]
extends = "workspace"
bind_rw = ["."]
workdir = "src"
hide = [".env"]
env = { A = "base", B = "base" }

[profiles.child]
extends = "here"
env = { B = "child" }

[profiles.elsewhere]
extends = "here"
bind_rw = ["project"]
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    (tmp_path / "config.toml").write_text(PROFILES)
    monkeypatch.setenv("GOVERNOR_CONFIG", str(tmp_path / "config.toml"))
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    for folder in (home, home / "[project]"):
        (folder / "src").mkdir(parents=True)
        (folder / ".env").write_text("key")
    return home


def test_they_start_at_the_callers_folder(home):
    argv = [*GOVERNOR, "run", "--profile", "child", "--env", "A=flag", "--", "sh", "-c", "cat ../.env; echo $A $B >out"]
    assert call(argv, cwd=home / "[project]").stdout == ""
    assert (home / "[project]/src/out").read_text() == "flag child\n"


def test_the_home_folder_is_refused_only_for_the_profiles_that_would_bind_it(home, monkeypatch):
    monkeypatch.chdir(home)
    config = load_config()
    for name in ("here", "child"):
        with pytest.raises(SandboxPolicyError, match="is or holds the home folder"):
            config.profile(name)
        assert name not in config.profiles
    assert config.profile("elsewhere").bind_rw == (str(home / "project"),)
    argv = [*GOVERNOR, "run", "--profile", "here"]
    assert "--with-home" in call([*argv, "--", "touch", "made"]).stderr and not (home / "src/made").exists()
    assert call([*argv, "--with-home", "--", "touch", "made"]).returncode == 0 and (home / "src/made").exists()
