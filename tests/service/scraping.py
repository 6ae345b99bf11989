"""A real `governor serve`, and what it says."""

import contextlib
import re
import subprocess
import urllib.request

from prometheus_client.parser import text_string_to_metric_families
from support.callers import GOVERNOR

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, headers=None):
    with _DIRECT.open(urllib.request.Request(url, headers=headers or {}), timeout=60) as response:
        return response.read().decode()


class Metrics:
    def __init__(self, families):
        self.samples = [sample for family in families for sample in family.samples]

    def __call__(self, name, **labels):
        """The sum over the series with these labels, or None if there is none."""
        values = [s.value for s in self.samples if s.name == f"governor_{name}" and labels.items() <= s.labels.items()]
        return sum(values) if values else None

    def labels(self, name):
        return {sample.labels[name] for sample in self.samples if name in sample.labels}


class Service:
    def __init__(self, address, process=None):
        self.address = address
        self.process = process

    def get(self, path, headers=None):
        return fetch(f"http://{self.address}{path}", headers)

    def scrape(self, headers=None):
        return Metrics(text_string_to_metric_families(self.get("/metrics", headers)))

    def settled(self):
        """After the scrape in which new counters show 0."""
        self.get("/metrics")
        return self.scrape()


@contextlib.contextmanager
def serving(*options):
    with subprocess.Popen(
        [*GOVERNOR, "serve", "--listen", "0", *options], stderr=subprocess.PIPE, text=True
    ) as process:
        try:
            said = ""
            while not (found := re.search(r"http://(\S+)/metrics", said)):
                line = process.stderr.readline()
                assert line, f"the service did not start: {said}"
                said += line
            yield Service(found[1], process)
        finally:
            process.kill()


def serving_all(host):
    """`governor serve --all-users` on a made-up host, which it ends with. Its `pid` is the one there."""
    serve = [*GOVERNOR, "serve", "--listen", "0", "--all-users"]
    process = host.start("root", "sh", "-c", 'echo $$; exec "$@" 2>&1', "-", *serve)
    pid = int(process.stdout.readline())
    while not (found := re.search(r"http://(\S+)/metrics", line := process.stdout.readline())):
        assert line, "the service did not start"
    service = Service(found[1], process)
    service.pid = pid
    return service
