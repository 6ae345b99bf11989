"""A job's result, as it is stored and as `run_batch` gives it. Keys may be added, but none may change or go."""

from __future__ import annotations

import base64
from typing import Any

from governor.batch.job import JobId
from governor.result import SandboxResult

Record = dict[str, Any]


def of_run(job_id: JobId, attempts: int, node: str | None, result: SandboxResult) -> Record:
    # The results file knows a torn line of its own by the first two keys.
    record = {"id": job_id, "attempts": attempts, "node": node, **result.to_dict()}
    for name, data in (("stdout", result.stdout), ("stderr", result.stderr)):
        try:
            record[name] = data.decode()
        except UnicodeDecodeError:
            record[name] = data.decode(errors="replace")
            record[f"{name}_base64"] = base64.b64encode(data).decode()
    return record


def of_error(job_id: JobId, attempts: int, node: str | None, error: str) -> Record:
    """It has every key of a run's result, so that code which reads results needs no second case."""
    blank = of_run(job_id, attempts, node, SandboxResult(0, b"", b"", 0, False, None, False))
    unknown = dict.fromkeys(("outcome", "exit_code", "duration_s", "run_id", "agent", "backend"))
    return blank | unknown | {"ok": False, "message": error, "error": error}
