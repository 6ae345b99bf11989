"""A job's result, as it is stored and as `run_batch` gives it. Keys may be added, but none may change or go."""

from __future__ import annotations

import base64
import json
from typing import Any

from governor._text.for_model import cut_in_middle
from governor.batch.job import JobId
from governor.result import SandboxResult

Record = dict[str, Any]

# JSON makes ordinary text in any language at most this much longer. A control character, though, takes six bytes.
_MOST_GROWTH = 3
_WIDEST_ESCAPE = len("\\ud83d\\ude00")
_SPARE_BYTES = 4096


def of_run(job_id: JobId, attempts: int, node: str | None, result: SandboxResult, output_bytes: int | None) -> Record:
    # `id` and `attempts` must come first, because the results file recognises a half-written line by them.
    record = {"id": job_id, "attempts": attempts, "node": node, **result.to_dict()}
    for name, data in (("stdout", result.stdout), ("stderr", result.stderr)):
        record[name], is_exact = _as_text(data, output_bytes)
        if not is_exact:
            record[f"{name}_base64"] = base64.b64encode(data).decode()
    return record


def _as_text(data: bytes, output_bytes: int | None) -> tuple[str, bool]:
    """Return a stream as text, and whether that text is exact.

    Output that would grow too much as JSON, such as a flood of control characters, is cut further.
    """
    try:
        text, is_exact = data.decode(), True
    except UnicodeDecodeError:
        text, is_exact = data.decode(errors="replace"), False
    if output_bytes is None:
        return text, is_exact
    room_bytes = _MOST_GROWTH * output_bytes + _SPARE_BYTES
    if len(text) * _WIDEST_ESCAPE <= room_bytes or len(json.dumps(text)) <= room_bytes:
        return text, is_exact
    return cut_in_middle(text, (output_bytes + _SPARE_BYTES) // _WIDEST_ESCAPE), False


def of_error(job_id: JobId, attempts: int, node: str | None, error: str) -> Record:
    """Return the record of a job that has no result. It has every key, so that readers need no special case."""
    blank = of_run(job_id, attempts, node, SandboxResult(0, b"", b"", 0, False, None, False), None)
    unknown = dict.fromkeys(("outcome", "exit_code", "duration_s", "run_id", "agent", "backend"))
    return blank | unknown | {"ok": False, "message": error, "error": error}
