"""All that the tests outside tests/unit know of Governor's private modules, so that a move changes only this file.

Look for a public way first: `support.command` has what the command shows. Each import here waits until a test uses
it, because imports are slow in a guest, and some venvs lack the extras. tests/unit/test_insides.py tries them all.
"""

import os
import pkgutil

# `from support.insides import NAME` gives any of these.
NAMES = {
    # These do, at a moment that the test chooses, what Governor otherwise does among other things.
    "sweep": "governor._sweep:sweep",
    "end_run": "governor._sweep:end_run",
    "obtain_image": "governor._images.pulling:obtain",
    "image_named": "governor._client.request:image_named",
    # This also removes the files that belong to the user's subordinate ids.
    "remove_folder": "governor._store.disk:remove_folder",
    # These are facts that nothing public shows.
    "callers_ids": "governor._linux.user_ids:callers_ids",
    "queue_files": "governor._pool.queue_files:files_of",
    "state_dir": "governor._state.location:state_dir",
    "live_runs": "governor._state.live:live_runs",
    "BUCKETS": "governor._operator.service.totals:BUCKETS",
    "MOST_HISTORY_LINE_BYTES": "governor._state.history:MOST_LINE_BYTES",
    # Tests drive these parts directly, to stage a race or a state that no real run reaches on demand.
    "Bus": "governor._limits.bus:Bus",
    "Group": "governor._linux.cgroupfs.group:Group",
    "HistoryReader": "governor._state.history:HistoryReader",
    "Kills": "governor._linux.cgroupfs.memory:Kills",
    "Membership": "governor._pool.membership:Membership",
    "Refusals": "governor._linux.cgroupfs.pids:Refusals",
    "Store": "governor._store.store:Store",
    "container_findings": "governor._operator.doctor.container:container_findings",
    "find_mount": "governor._linux.cgroupfs.mount:find_mount",
    "forbid_new_privileges": "governor._linux.calls:forbid_new_privileges",
    "listen_for_metadata_calls": "governor._isolation.landlock.metadata:listen",
    "remove_pool": "governor._limits.choice:remove_pool",
}
# A template's command line holds this, and so does that of each keeper that it forks.
TEMPLATE_MODULE = "governor._keeper.processes.template"

# Each of these is a line of code for the start of a caller's script.
PRINT_THE_BACKEND_TO_WARM_UP = "from governor._client import keepers; keepers.warm_up = print"
DELAY_EACH_KEEPERS_BIRTH = (
    "from governor._client import keepers; keepers._BOOT = keepers._BOOT.replace('main(', "
    f"'import time, {TEMPLATE_MODULE} as template; site = template.Site; "
    "template.Site = lambda *arguments: time.sleep(1) or site(*arguments); main(')"
)
REFUSE_EACH_SPAWNERS_FORK = (  # The error is that of a bad descriptor, which does as well as any.
    "from governor._client import keepers; keepers._BOOT = keepers._BOOT.replace('main(', "
    "'import governor._keeper.processes.starters as starters; "
    'starters.os = type(os)("os"); starters.os.close = os.close; starters.os.fork = lambda: os.close(-1); main(\')'
)


def __getattr__(name):
    if name not in NAMES:
        raise AttributeError(name)
    return pkgutil.resolve_name(NAMES[name])


def import_line(name):
    """The line that gives a caller's script one of NAMES."""
    module, _, own_name = NAMES[name].partition(":")
    return f"from {module} import {own_name} as {name}"


def has_subordinate_ids():
    from governor._linux.user_ids import callers_ids

    return bool(callers_ids().others)


def syscall_number(name):
    from governor._isolation.syscalls import MACHINES

    return MACHINES[os.uname().machine][0].numbers[name]


def forget_past_warnings(monkeypatch):
    """Governor gives each warning once in a process, and an earlier test may have drawn it."""
    from governor._text import warnings

    monkeypatch.setattr(warnings, "_said", {})


def send_warnings_to_the_log(monkeypatch):
    """A command that ran in this process may have taken them from the log."""
    from governor._text import warnings

    monkeypatch.setattr(warnings, "_sinks", [])


def template_count():
    from governor._client import keepers

    return len(keepers._templates)


def busy_keeper_count():
    from governor._client import keepers

    return len(keepers._busy)


def spare_connection_count(box=None):
    """The descriptors that this process holds for idle keepers, and for the later commands of `box`."""
    from governor._client import keepers

    count = sum(len(template.idle) for template in keepers._templates.values())
    if box:
        count += len(box._lease._spares)
    return count


def take_live_runs_for_another_versions(monkeypatch):
    from governor._state import live

    monkeypatch.setattr(live, "VERSION", live.VERSION + 1)


def speak_an_older_protocol(monkeypatch):
    from governor._protocol import messages

    monkeypatch.setattr(messages, "VERSION", messages.VERSION - 1)


def keeper_files():
    """What each busy keeper has written about its run, by the file's path. The keepers are not asked."""
    from governor._state import live

    descriptions = {stem + ".run": live.read_description(stem) for stem in live.stems()}
    return {path: description for path, description in descriptions.items() if description}


def state_files(part):
    """The files of `live` runs or of `pools`, in the state folder and in its spare."""
    from governor._state import shelves

    return shelves.files(part, "")


def pool_ceilings():
    from governor._pool import membership

    return [ceiling for ceiling, _ in membership.listed()]


def blank_run_record():
    """The history's record of a run about which nothing is known."""
    from governor._state.journal import run_record
    from governor._verdict.evidence import Evidence
    from governor._verdict.judge import judge

    description = {"started_at": 0, "pool": None, "command": "true", "limits": {}}
    return run_record(description, judge(Evidence("", "a", "portable", {})))


def append_to_history(*records):
    from governor._state.journal import Journal

    journal = Journal()
    for record in records:
        journal.append(record)
    journal.close()


def new_exporter():
    """The service's metrics, with no process or port. Each `scrape()` reads the state folder afresh."""
    from governor._operator.service.exporter import Exporter
    from governor._operator.service.totals import Totals

    return Exporter(Totals())


def import_the_service():
    """Import what `governor serve` would, so that a fork of this process starts it at once."""
    import governor._operator.service.server
    import governor.cli.serve  # noqa: F401


def prune(store, older_than_s):
    """Prune the store at this path. `governor prune` sweeps first, which would hide what a test had left."""
    from governor._changes import pruning
    from governor._store.store import Store

    pruning.prune(Store(str(store)), older_than_s)


def layer_count(snapshot, folder):
    from governor.snapshot import stored_snapshot

    return len(stored_snapshot(snapshot).manifest().volumes[str(folder)].layers)


def unpack_layer(store, path, digest, unpacked_digest):
    """Add one layer to the store, as a pull does once it has fetched an image that claims these digests."""
    from governor._images import pulling
    from governor._store.store import Store

    with pulling.workshop(Store(str(store))) as (holder, _):
        pulling.add(holder, None, [pulling.Blob(path, digest, unpacked_digest)], {})


def limit_files_in_an_image(monkeypatch, count):
    from governor._images import pulling

    monkeypatch.setattr(pulling, "MOST_FILES", count)


def retry_pulls_at_once(monkeypatch):
    from governor._images import skopeo

    monkeypatch.setattr(skopeo, "RETRY_PAUSES_S", (0, 0))


def new_certificates(host):
    """The certificate of a new authority, and a key and certificate that it has issued for `host`, as PEM."""
    from governor._network import authority

    own = authority.own_authority.__wrapped__()
    return own[0], authority.issue(own, host)
