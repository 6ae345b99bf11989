"""`governor install`, in a made-up HOME and with no systemctl in reach. test_units.py starts the units."""

import os
import socket
import sys

import pytest

from service.scraping import serving


@pytest.fixture
def units(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("XDG_CONFIG_HOME", raising=False)
    return tmp_path / ".config/systemd/user"


def test_a_dry_run_shows_what_is_then_written(cli, units, state):
    plan = cli("install", "--user", "--dry-run", "--listen", "9900")
    assert (plan.status, units.exists(), state.exists()) == (0, False, False)
    done = cli("install", "--user", "--listen", "9900")
    assert (done.status, sorted(os.listdir(units))) == (0, ["governor.service", "governor.slice"])
    assert all(f"would write {path}\n{path.read_text()}" in plan.out for path in units.iterdir())
    service = (units / "governor.service").read_text()
    assert f'ExecStart=":{sys.executable}" -P -m governor serve --listen 127.0.0.1:9900\n' in service
    assert f'Environment="GOVERNOR_STATE_DIR={state}"\n' in service
    assert "systemd has not read the units" in done.err


def test_the_systems_units_include_the_drop_in_that_delegates_cpu(cli, units):
    plan = cli("install", "--dry-run", "--force").out
    assert "/etc/systemd/system/user@.service.d/governor-delegate.conf" in plan


def test_its_own_files_are_replaced_and_an_edited_one_only_by_force(cli, units):
    cli("install", "--user")
    assert cli("install", "--user").out.count("is up to date") == 2
    assert cli("install", "--user", "--listen", "9900").out.count("wrote") == 1
    edited = (units / "governor.slice").read_text().replace("80%", "50%")
    (units / "governor.slice").write_text(edited)
    refused = cli("install", "--user", "--listen", "9901")
    assert (refused.status, "--force" in refused.err) == (1, True)
    assert (units / "governor.slice").read_text() == edited
    assert "9900" in (units / "governor.service").read_text()
    assert cli("install", "--user", "--force").out.count("wrote") == 2


def test_a_path_stays_a_path_in_the_unit_or_is_refused(cli, units, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/opt/100% of $HOME/python")
    assert 'ExecStart=":/opt/100%% of $HOME/python" ' in cli("install", "--user", "--dry-run").out
    monkeypatch.setattr(sys, "executable", "/opt/a\nExecStartPre=/bin/false")
    assert (cli("install", "--user").status, units.exists()) == (1, False)


def test_a_port_in_use_is_noticed_unless_the_users_own_service_has_it(cli, units):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        refused = cli("install", "--user", "--listen", port)
        assert (refused.status, units.exists()) == (1, False)
        assert f"127.0.0.1:{port} is in use" in refused.err and "--listen" in refused.err
        assert "is in use" in cli("install", "--user", "--listen", port, "--dry-run").err
        assert cli("install", "--user", "--listen", port, "--force").status == 0
    with serving() as service:
        again = cli("install", "--user", "--listen", service.address)
        assert (again.status, "in use" in again.err) == (0, False)


def test_only_all_users_gives_the_systems_service_everyones_runs_and_the_rights_for_that(cli, units):
    plain, for_all = (cli("install", "--dry-run", "--force", *flag).out for flag in ([], ["--all-users"]))
    for words in ("--all-users\n", "CAP_SETUID"):
        assert (words in plain, words in for_all) == (False, True)
    assert (cli("install", "--user", "--all-users").status, units.exists()) == (1, False)
