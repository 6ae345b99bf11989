"""`governor doctor`."""

from __future__ import annotations

import argparse
import json
import os
import textwrap
from dataclasses import asdict

from governor._operator import doctor
from governor._text import warnings

_INDENT = " " * 32


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    parser.epilog = "It exits with 1 only if no run can start. What else is missing, it prints with the fix."
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    os.environ["GOVERNOR_HISTORY_BYTES"] = "0"  # its own OOM kills must not reach the metrics, and page someone
    warnings.redirect(lambda text: None)  # the findings say it all
    backend, reason = doctor.chosen_backend()
    if args.json:
        checks = [asdict(finding) for finding in doctor.findings()]
        print(json.dumps({"backend": backend, "reason": reason, "checks": checks}, indent=2))
    else:
        print(f"Runs here use the {backend} backend." if backend else "No run can start here.", reason, end="\n\n")
        for finding in doctor.findings():
            detail = finding.detail.replace("\n", "\n" + _INDENT)
            print(f"{'ok' if finding.ok else 'missing':<9}{finding.name:<23}{detail}", flush=True)
            if finding.fix:
                print(textwrap.indent(f"{'Tip' if finding.ok else 'Fix'}: {finding.fix}", _INDENT))
    return 0 if backend else 1
