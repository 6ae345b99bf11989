"""Records and statuses as keepers make them, for tests that need more of them than real runs could give."""

import secrets
import time

from support import insides

_BLANK = insides.blank_run_record()


def record(usage=None, **fields):
    usual = {"run_id": secrets.token_hex(6), "started_at": time.time(), "outcome": "exited", "exit_code": 0}
    return _BLANK | usual | fields | {"usage": _BLANK["usage"] | (usage or {})}


def hit(limit, count=1, owner="agent"):
    return {"limit": limit, "owner": owner, "count": count, "at_s": 0.5}


def append(*records):
    insides.append_to_history(*records)
