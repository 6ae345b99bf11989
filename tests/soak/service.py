"""`governor serve`, on a port that the kernel chooses."""

import http.client
import os
import re
import signal

from prometheus_client.parser import text_string_to_metric_families
from support import insides

from governor.cli import main
from soak import processes

insides.import_the_service()


class Service:
    def __init__(self, log_path):
        self._log_path = log_path
        self._log_start = 0
        self.pid = None

    def restart(self):
        self.kill()
        with open(self._log_path, "ab") as log:
            self._log_start = log.tell()
            self.pid = processes.fork(lambda: _serve(log.fileno()), log.fileno())

    def kill(self):
        if self.pid:
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)
        self.pid = None

    def log(self):
        return self._log_path.read_text()

    def scrape(self):
        """The metrics as text, or None while it has yet to listen."""
        if not (port := re.search(r"http://127\.0\.0\.1:(\d+)/", self.log()[self._log_start :])):
            return None
        connection = http.client.HTTPConnection("127.0.0.1", int(port[1]), timeout=120)
        try:
            connection.request("GET", "/metrics")
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        assert response.status == 200, text
        return text

    def runs_counted(self):
        samples = (sample for family in text_string_to_metric_families(self.scrape()) for sample in family.samples)
        return sum(sample.value for sample in samples if sample.name == "governor_runs_total")


def _serve(log_fd):
    os.dup2(log_fd, 2)
    # Each job has a name of its own, so nearly all are counted as `other`.
    return main(["serve", "--listen", "127.0.0.1:0", "--max-agents", "5"])
