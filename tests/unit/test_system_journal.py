"""Writing to the socket of systemd's journal."""

import socket

from governor._state.system_journal import log_if_limited

RECORD = {"run_id": "1", "agent": "a", "outcome": "memory", "message": "", "retryable": False, "usage": {}}


def test_a_journal_that_is_stuck_or_absent_holds_up_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log_if_limited(RECORD, None, "socket")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as journal:
        journal.bind("socket")
        log_if_limited(RECORD | {"outcome": "cancelled"}, None, "socket")
        for _ in range(2000):
            log_if_limited(RECORD, None, "socket")
        assert b"GOVERNOR_OUTCOME\n\6\0\0\0\0\0\0\0memory\n" in journal.recv(4096)
