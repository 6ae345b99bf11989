"""With no option given, a batch loses nothing, leaks nothing, and gives no job another's result."""

import json
import re

import pytest
from support.programs import sh

from governor import SANDBOX_OFF, SANDBOX_STRICT, SandboxPolicyError, run_batch


@pytest.fixture
def checkout(tmp_path):
    (folder := tmp_path / "checkout").mkdir()
    return folder


def test_with_no_profile_a_job_cannot_reach_the_users_files(batch, tmp_path):
    (key := tmp_path / "key").write_text("secret")
    jobs = [{"id": 1, "argv": sh(f"cat {key}; rm {key}; echo ran")}]
    batch.write(jobs)
    batch.run(check=True)
    assert [record["stdout"] for record in (*run_batch(jobs), batch.results()[1])] == ["ran\n"] * 2
    assert [record["stdout"] for record in run_batch(jobs, SANDBOX_OFF)] == ["secretran\n"]


def test_the_workspace_profile_is_the_config_files(batch, tmp_path, monkeypatch):
    (config := tmp_path / "config.toml").write_text('[profiles.workspace]\nextends = "workspace"\nnofile = 77\n')
    monkeypatch.setenv("GOVERNOR_CONFIG", str(config))
    batch.write(jobs := [{"id": 1, "argv": sh("ulimit -n")}])
    batch.run(check=True)
    assert [record["stdout"] for record in (*run_batch(jobs), batch.results()[1])] == ["77\n"] * 2


def test_edited_jobs_are_named_and_nothing_runs(batch):
    batch.write({"id": name, "argv": ["true"]} for name in "abc")
    batch.run(check=True)
    before = batch.out.read_bytes()
    programs = {"new": "true", "a": "false", "b": "true", "c": "false"}
    batch.write(jobs := [{"id": name, "argv": [program]} for name, program in programs.items()])
    done = batch.run()
    assert done.returncode == 1 and "results: 'a', 'c'." in done.stderr
    for given, names in ((jobs, "'a', 'c'."), (iter(jobs[1:]), "'a'.")):
        with pytest.raises(SandboxPolicyError, match=re.escape(names)):
            list(run_batch(given, out=batch.out))
    assert batch.out.read_bytes() == before


def test_any_part_of_a_job_counts_as_an_edit_but_its_spelling_and_the_batchs_policy_do_not(tmp_path):
    job = {"id": 1, "argv": ["echo", 1], "files": {"a": "1"}, "policy": {"memory_bytes": "64M"}}
    (record,) = run_batch([job], SANDBOX_OFF, out=(out := tmp_path / "out"))
    respelt = job | {"id": "1", "argv": ["echo", "1"], "env": None, "policy": {"nproc": None, "memory_bytes": 64 << 20}}
    assert list(run_batch([respelt], SANDBOX_STRICT, out=out)) == []
    edits = [{"stdin": "x"}, {"env": {"A": "1"}}, {"files": {"a": "2"}}, {"policy": {"memory_bytes": "65M"}}]
    for edit in (*edits, {"agent": "other"}, {"policy": SANDBOX_STRICT}):
        with pytest.raises(SandboxPolicyError, match="edited"):
            list(run_batch([job | edit], SANDBOX_OFF, out=out))
    del record["job_checksum"]
    out.write_text(json.dumps(record) + "\n")
    assert list(run_batch([job | edits[0]], SANDBOX_OFF, out=out)) == []


@pytest.mark.parametrize("whose", ["batch", "job"])
@pytest.mark.parametrize("which", ["out", "jobs"])
def test_a_link_that_leads_out_of_a_writable_bind_is_not_followed(batch, checkout, which, whose):
    batch.write([{"id": 1, "argv": ["true"], "policy": {"bind_rw": [str(checkout)]} if whose == "job" else None}])
    (link := checkout / "link").symlink_to(getattr(batch, which))
    setattr(batch, which, link)
    done = batch.run(*(["--rw", checkout] if whose == "batch" else []))
    assert (done.returncode, batch.out.exists()) == (1, False) and "is a link in a writable bind" in done.stderr
    batch.write([{"id": 1, "argv": ["true"]}])
    batch.run(check=True)


@pytest.mark.parametrize("target", [".git/config", "data/set", "sub/.env", "../outside", "plain"])
def test_a_link_is_followed_only_to_what_the_agent_could_write(checkout, target):
    (checkout / target).parent.mkdir(exist_ok=True)
    (checkout / target).touch()
    (checkout / "data").mkdir(exist_ok=True)
    (checkout / "out").symlink_to(target)
    policy = SANDBOX_STRICT.with_binds(rw=[checkout], ro=[checkout / "data"])
    policy = policy.replace(hide=[f"{checkout}/**/.env"] if ".env" in target else [])
    results = run_batch([{"id": 1, "argv": ["true"]}], policy, out=checkout / "out")
    if target == "plain":
        assert list(results) == [json.loads((checkout / target).read_text())]
    else:
        with pytest.raises(SandboxPolicyError, match="is a link"):
            list(results)
        assert (checkout / target).read_text() == ""


def test_kept_results_do_not_go_where_a_job_has_pointed_their_folder(batch, checkout, tmp_path, scratch):
    (outside := tmp_path / "outside").mkdir()
    (folder := checkout / "results").mkdir()
    batch.out = folder / "out"
    batch.write([{"id": 1, "argv": sh(f"rm -r {folder}; ln -s {outside} {folder}")}])
    assert batch.run("--rw", checkout).returncode == 1
    assert (list(outside.iterdir()), len(list(scratch.glob("kept-*")))) == ([], 1)
