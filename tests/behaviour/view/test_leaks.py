"""The view is as wide as tools need, and holds none of the markers in a made-up /etc and HOME."""

import os
import shutil
import socket

import pytest
from support.callers import call, script
from support.views import make_files, whole_host

IN_ETC = """
    shadow gshadow machine-id sudoers environment gitconfig npmrc pip.conf netrc krb5.keytab profile.d/token.sh
    ssh/ssh_host_rsa_key ssl/private/host.key pki/tls/private/host.key apt/auth.conf docker/key.json R/Renviron.site
    maven/settings.xml php/8.2/cli/php.ini postgresql/15/main/pg_hba.conf chromium.d/apikeys
    java-17-openjdk/management/jmxremote.password java-17-openjdk/security/server.jks ssl/certs/server.key
"""
# Each lies among files that are shown, and only its mode says that it is private.
CLOSED = ["ssl/certs/localhost.pem", "fonts/conf.d/99-mine.conf", "inputrc", "java-17-openjdk/closed"]
PUBLIC = ["ssl/certs/ca.pem", "fonts/fonts.conf", "java-17-openjdk/security/java.security", "maven/m2.conf", "services"]
IN_HOME = ".ssh/id_rsa .aws/credentials .git-credentials .config/gh/hosts.yml .cargo/credentials.toml"
LOOK = """
    import governor
    policy = getattr(governor, sys.argv[1]).replace(wall_seconds=None, cpu_seconds=None)
    if policy.use_bubblewrap:
        policy = policy.with_binds(ro=["~/.gitconfig", "~/.cargo/bin", "~/.config/git"])
        line = "grep -rhs MARK $(ls -d /* | grep -vE '^/(usr|proc|sys|dev|s?bin|lib.*)$'); grep -Rhs MARK /etc/*/ ~"
    else:
        line = "grep -rhs MARK /etc ~"
    line += "; find /etc /run /var ~ -maxdepth 3 -type s -name 'host.sock' -printf 'MARK:socket\\\\n'"
    if sys.argv[2] == "sandbox":
        with governor.Sandbox(policy) as box:
            print(box.run(line).stdout.decode())
    else:
        print(run_sandboxed(["sh", "-c", line], policy).stdout.decode())
"""


def marked(names):
    return {name: f"MARK:{name}\n" for name in names}


@pytest.fixture
def look(on_disk):
    """The markers that a profile can find, when Governor runs with the made-up folders in place of the host's."""
    closed = [*CLOSED[:-1], f"{CLOSED[-1]}/file"]
    etc = make_files(on_disk / "etc", marked([*IN_ETC.split(), *closed, *PUBLIC]))
    home = make_files(on_disk / "home", marked([*IN_HOME.split(), ".gitconfig", ".cargo/bin/x", ".config/git/ignore"]))
    for name in CLOSED:
        (etc / name).chmod(0o700)
    shutil.copy("/etc/ld.so.cache", etc)
    make_files(etc, {"passwd": f"MARK:passwd:1:1::/:/bin/sh\nme:x:{os.getuid()}:0::{home}:/bin/sh\n"})
    (etc / "fonts/conf.d/link.conf").symlink_to("/etc/shadow")
    (etc / "papersize").symlink_to("ssl/certs/localhost.pem")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{etc}/fonts/host.sock")

    def look(profile, way):
        made_up = whole_host("--bind", etc, "/etc")
        done = call([*made_up, *script(LOOK), profile, way], "portable", env={"HOME": home})
        assert done.returncode == 0, done.stderr
        return {line.split(":")[1] for line in done.stdout.split()}

    return look


@pytest.mark.parametrize(
    ("profile", "way"), [("SANDBOX_STRICT", "run"), ("SANDBOX_WORKSPACE", "run"), ("SANDBOX_WORKSPACE", "sandbox")]
)
def test_only_what_is_public_or_bound_can_be_found(look, profile, way):
    assert look(profile, way) == {*PUBLIC, ".gitconfig", ".cargo/bin/x", ".config/git/ignore"}


def test_without_isolation_every_marker_is_found(look):
    assert look("SANDBOX_OFF", "run") >= {*IN_ETC.split(), *IN_HOME.split(), *CLOSED[:-1], "passwd", "socket"}
