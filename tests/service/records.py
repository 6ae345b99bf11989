"""Records and statuses as keepers make them, for tests that need more of them than real runs could give."""

import secrets
import time

from governor._state.journal import Journal, run_record
from governor._verdict.evidence import Evidence
from governor._verdict.judge import judge

_BLANK = run_record(
    {"started_at": 0, "pool": None, "command": "true", "limits": {}}, judge(Evidence("", "a", "portable", {}))
)


def record(usage=None, **fields):
    usual = {"run_id": secrets.token_hex(6), "started_at": time.time(), "outcome": "exited", "exit_code": 0}
    return _BLANK | usual | fields | {"usage": _BLANK["usage"] | (usage or {})}


def hit(limit, count=1, owner="agent"):
    return {"limit": limit, "owner": owner, "count": count, "at_s": 0.5}


def append(*records):
    journal = Journal()
    for one in records:
        journal.append(one)
    journal.close()
