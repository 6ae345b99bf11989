"""The profiles for coding agents, with small programs laid out as the real installers do. tests/agents has the rest."""

import os
import shutil
import threading

import pytest
from support.callers import GOVERNOR, call
from support.checkouts import sh
from support.views import make_files

from governor import SandboxPolicyError, load_config

AGENTS = ("claude", "codex", "gemini", "opencode")
KEY = "sk-made-up-0123456789"
NVM = ".nvm/versions/node/v22.1.0"
# Beside an installation lie logins and other programs, which must stay out of view.
PRIVATE = (
    *(".claude/.credentials.json", ".codex/auth.json", ".opencode/opencode.json", ".local/bin/other"),
    *(f"{NVM}/etc/npmrc", f"{NVM}/lib/node_modules/other/index.js", ".npm-global/lib/node_modules/@scope/other/x"),
)


@pytest.fixture(autouse=True)
def me(on_disk, work, monkeypatch):
    """A made-up user in their checkout, with no config file, no key and no agent."""
    home = make_files(on_disk / "me", dict.fromkeys(PRIVATE, "private\n"))
    for name in [name for name in os.environ if name.endswith(("_KEY", "_TOKEN")) or name.startswith("XDG_")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("GOVERNOR_CONFIG", raising=False)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    monkeypatch.chdir(work)
    yield home
    shutil.rmtree(f"{os.environ['GOVERNOR_STATE_DIR']}/homes", ignore_errors=True)


def run(profile, line, *flags, status=0, **options):
    done = call([*GOVERNOR, "run", "--profile", profile, *flags, "--", "sh", "-c", line], **options)
    assert done.returncode == status, done.stderr
    return done.stdout if status == 0 else done.stderr


def program(path, text):
    make_files(path.parent, {path.name: text})
    path.chmod(0o755)


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def configure(me, text):
    make_files(me, {".config/governor/config.toml": text})


def with_nvm(me):
    for prefix, word in ((NVM, "works"), (".nvm/versions/node/v8.9.0", "too old")):
        package = me / prefix / "lib/node_modules/@google/gemini-cli"
        program(me / prefix / "bin/nvms-node", '#!/bin/sh\nexec sh "$@"\n')
        program(package / "bundle/gemini.js", f"#!/usr/bin/env nvms-node\ncat {package}/node_modules/part\n")
        make_files(package, {"node_modules/part": f"{word}\n"})
        link(me / prefix / "bin/gemini", "../lib/node_modules/@google/gemini-cli/bundle/gemini.js")
    return "gemini", me / NVM / "bin"


def with_npm(me):
    program(me / ".npm-global/lib/node_modules/@scope/claude/bin/claude.exe", "#!/bin/sh\necho works\n")
    link(me / ".npm-global/bin/claude", "../lib/node_modules/@scope/claude/bin/claude.exe")
    return "claude", me / ".npm-global/bin"


def with_claudes_installer(me):
    program(me / ".local/share/claude/versions/2.1.0", "#!/bin/sh\necho works\n")
    link(me / ".local/bin/claude", me / ".local/share/claude/versions/2.1.0")
    return "claude", me / ".local/bin"


def with_claudes_local_install(me):
    modules = me / ".claude/local/node_modules"
    program(modules.parent / "claude", f'#!/bin/bash\nexec {modules}/.bin/claude "$@"\n')
    program(modules / "@scope/claude/cli.js", f"#!/bin/sh\ncat {modules}/beside/part\n")
    make_files(modules, {"beside/part": "works\n"})
    link(modules / ".bin/claude", "../@scope/claude/cli.js")
    return "claude", modules.parent


def with_codexs_installer(me):
    release = me / ".codex/packages/standalone/releases/1.0"
    program(release / "bin/codex", f"#!/bin/sh\nexec {release}/codex-path/rg\n")
    program(release / "codex-path/rg", "#!/bin/sh\necho works\n")
    link(me / ".codex/packages/standalone/current", release)
    link(me / ".local/bin/codex", me / ".codex/packages/standalone/current/bin/codex")
    return "codex", me / ".local/bin"


def with_opencodes_installer(me):
    program(me / ".opencode/bin/opencode", "#!/bin/sh\necho works\n")
    return "opencode", me / ".opencode/bin"


INSTALLERS = (
    *(with_nvm, with_npm, with_claudes_installer, with_claudes_local_install),
    *(with_codexs_installer, with_opencodes_installer),
)


@pytest.mark.parametrize("install", INSTALLERS)
def test_the_agent_is_found_and_nothing_beside_it_is_shown(me, install):
    agent, folder = install(me)
    line = f"{agent}; cd {me}; cat {' '.join(PRIVATE)}; cd; cat {' '.join(PRIVATE)}; true"
    assert run(agent, line) == "works\n"
    assert run(agent, line, env={"PATH": f"{folder}:/usr/bin:/bin"}) == "works\n"
    run("coding-agent", f"{folder}/{agent}", status=127)


def test_a_program_in_the_checkout_brings_no_bind(me, work, monkeypatch):
    program(me / "tool", "#!/bin/sh\n")
    link(work / "node_modules/.bin/claude", me / "tool")
    monkeypatch.setenv("PATH", f"{work}/node_modules/.bin:node_modules/.bin:/usr/bin")
    assert load_config().profile("claude").bind_ro == load_config().profile("workspace").bind_ro


def test_untracked_secrets_are_hidden_and_tracked_examples_are_not(repo):
    shown = {".env.example": "shown", "src/.npmrc": "shown"}
    make_files(repo, shown)
    link(repo / "src/deep/.env", "../../.env.example")
    sh(repo, "git add -A; git commit -qm Examples; git init -q inner")
    hidden = dict.fromkeys(
        [".env", "src/.env.local", "app/[id]/prod.env", ".envrc", "inner/.env", "build/.env"], "secret"
    )
    shown |= {"venv/.env/bin/activate": "shown", "environment.py": "shown"}
    make_files(repo, hidden | shown)
    line = "grep -rl --exclude-dir=.git -e secret -e shown . | sort"
    assert run("claude", line).split() == sorted(f"./{name}" for name in shown)
    assert len(run("workspace", line, "--cow", ".").split()) == len(hidden | shown)


def test_secrets_are_hidden_in_a_folder_without_git_and_on_the_next_day(work):
    make_files(work, {".env": "secret"})
    assert run("codex", "cat .env; echo monday >a") == ""
    make_files(work, {"src/.env.local": "secret"})
    assert run("codex", "cat .env src/.env.local a", "--from", "last") == "monday\n"
    (work / "src/.env.local").unlink()
    assert call([*GOVERNOR, "apply", "last"]).returncode == 0
    assert sh(work, "cat a .env; ls -A src") == "monday\nsecretc\ndeep\n"


def test_a_secret_that_is_saved_anew_while_the_checkout_is_copied_stays_hidden(work, on_disk):
    make_files(work, {".env": "secret"})
    is_over = threading.Event()

    def save_as_an_editor_does():
        while not is_over.wait(0.01):
            (on_disk / "draft").write_text("secret")
            (on_disk / "draft").rename(work / ".env")

    editor = threading.Thread(target=save_as_an_editor_does)
    editor.start()
    try:
        # bwrap gives up if a save falls within its own mount of that file, and then nothing is run.
        runs = [call([*GOVERNOR, "run", "--profile", "claude", "--", "sh", "-c", "cat .env; echo ran"]) for _ in "123"]
    finally:
        is_over.set()
        editor.join()
    assert {done.stdout for done in runs} - {""} == {"ran\n"}


@pytest.mark.parametrize("binds", ['bind_cow = ["~/cache", "."]', 'bind_cow = ["~/cache"]\nbind_rw = ["."]'])
def test_checkouts_that_share_another_folder_do_not_share_a_home(me, on_disk, monkeypatch, binds):
    (me / "cache").mkdir()
    (on_disk / "other").mkdir()
    configure(me, f"[profiles.claude]\n{binds}")
    first_home = load_config().profile("claude").home
    monkeypatch.chdir(on_disk / "other")
    assert load_config().profile("claude").home != first_home


def test_a_launcher_that_leads_into_the_checkout_brings_no_bind(me, work):
    program(work / "cli.js", f"#!{me}/.claude/.credentials.json\n")
    link(me / ".local/bin/claude", work / "cli.js")
    assert f"{me}/.claude/.credentials.json" not in load_config().profile("claude").bind_ro


def test_each_agent_and_each_checkout_has_its_own_home(work, on_disk):
    run("claude", "echo said >~/conversation")
    assert run("claude", "ls ~") == "conversation\n"
    assert run("codex", "ls ~") == ""
    same_name = on_disk / "elsewhere/work"
    same_name.mkdir(parents=True)
    assert run("claude", "ls ~", cwd=same_name) == ""
    run("claude", "touch ~/login", "--home", "mine")
    assert run("claude", "ls ~", "--home", "mine", cwd=same_name) == "login\n"
    work.rename(on_disk / "old")
    work.mkdir()
    assert run("claude", "ls ~", cwd=work) == ""


@pytest.mark.parametrize("name", ["ünï côde", "-", "x" * 200, "a\nb"])
def test_any_folders_name_gives_a_home(on_disk, name):
    (on_disk / name).mkdir()
    assert run("claude", "touch ~/note; ls ~", cwd=on_disk / name) == "note\n"


@pytest.mark.parametrize("agent", AGENTS)
def test_a_profile_has_no_budgets_and_only_named_hosts(agent, work):
    policy = load_config().profile(agent)
    assert (policy.wall_seconds, policy.cpu_seconds, policy.write_bytes, policy.kill_on) == (None, None, None, ())
    assert policy.bind_cow == (str(work),) and policy.memory_bytes and not policy.secrets
    assert policy.deny_network and policy.allow_hosts and not any("*" in host for host in policy.allow_hosts)


def test_a_key_that_is_set_becomes_a_secret():
    line = 'echo "$ANTHROPIC_API_KEY/$OPENAI_API_KEY"'
    assert run("claude", line, env={"ANTHROPIC_API_KEY": ""}) == "/\n"
    inside = run("claude", line, env={"ANTHROPIC_API_KEY": KEY, "OPENAI_API_KEY": KEY + "x"})
    assert inside == "sk-stand-in-for-ANTHROPIC_API_KEY-kept-by-governor/\n"


@pytest.mark.parametrize("extends", ["", 'extends = "claude"'])
def test_a_users_profile_of_that_name_adjusts_the_built_in_one(me, extends):
    with_npm(me)
    built_in = load_config().profile("claude")
    configure(
        me, f'[profiles.claude]\n{extends}\nmemory_bytes = "8G"\nallow_hosts = ["example.com"]\nbind_ro = ["/usr"]'
    )
    own = load_config().profile("claude")
    assert (own.memory_bytes, own.home) == (8 << 30, built_in.home)
    assert own.allow_hosts == ("example.com", *built_in.allow_hosts)
    assert run("claude", "claude") == "works\n"


def test_a_users_profile_can_replace_one_or_share_a_home(me):
    configure(me, '[profiles.claude]\nextends = "strict"\n[profiles.mine]\nextends = "codex"\nhome = "shared"')
    config = load_config()
    assert config.profile("claude") == config.profile("strict")
    assert config.profile("mine") == config.profile("codex").replace(home="shared")


def test_a_users_settings_for_a_program_replace_the_built_in_ones(me):
    assert "daemon_auto_start" in run("codex", "cat /etc/codex/config.toml")
    make_files(me, {"codex.toml": "mine"})
    configure(me, '[profiles.codex]\nprogram_settings = { "/etc/codex/config.toml" = "~/codex.toml" }')
    assert run("codex", "cat /etc/codex/config.toml") == "mine"


def test_a_fifth_agent_takes_only_a_table(me, work):
    program(me / "tools/fifth", "#!/bin/sh\necho $FIFTH_KEY; cat .env\n")
    make_files(work, {".env": "secret"})
    keys = 'program = "fifth"\nprogram_folders = ["~/tools"]\nprovider_keys = { FIFTH_KEY = ["api.example.com"] }'
    configure(me, f'[profiles.fifth]\nextends = "coding-agent"\n{keys}')
    assert run("fifth", "fifth", env={"FIFTH_KEY": KEY}) == "sk-stand-in-for-FIFTH_KEY-kept-by-governor\n"
    assert load_config().profile("fifth").home.startswith("fifth-work-")


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ('program = "~/bin/claude"', "program_folders"),
        ('program_folders = ["bin"]', "start with / or ~"),
        ('provider_hosts = "example.com"', "must be a list"),
        ('provider_hosts = ["https://example.com"]', "provider_hosts"),
        ('provider_keys = ["KEY"]', "provider_keys"),
        ('hide_untracked = ["config/keys"]', "goes in hide"),
        ('home_per_folder = "yes"', "true or false"),
        ('home_per_folder = true\nhome = "a"', "Keep one"),
        ("provider_host = []", "Did you mean 'provider_hosts'"),
    ],
)
def test_a_mistake_in_those_keys_is_named(me, line, complaint):
    configure(me, f"[profiles.claude]\n{line}")
    with pytest.raises(SandboxPolicyError, match=f"config.toml: profile 'claude': .*{complaint}"):
        load_config()


def test_a_typo_and_the_home_folder_are_refused(me):
    assert "Did you mean 'claude'" in run("cluade", "true", status=125)
    assert "holds the home folder" in run("claude", "true", status=125, cwd=me)
