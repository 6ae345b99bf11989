"""`governor batch`: run a file of jobs, and resume from its results."""

from __future__ import annotations

import argparse
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, redirect_stdout

from governor.batch import display
from governor.batch.driver import RETRIES, choose_runner, stream_to
from governor.batch.job import Defaults
from governor.batch.jobfile import open_jobs
from governor.batch.record import Record
from governor.batch.resultsfile import open_results
from governor.batch.summary import Summary
from governor.cli import command_flags, complain, flags
from governor.errors import EXPECTED, SandboxPolicyError


def add_arguments(parser: argparse.ArgumentParser, command: str) -> None:
    add = parser.add_argument
    add("job_file", metavar="JOBS.jsonl", help='one job a line, such as {"id": 1, "argv": ["true"]}; - is stdin')
    add("--out", required=True, metavar="RESULTS.jsonl", help="append results here, and skip the jobs that have one")
    add("--jobs", type=int, metavar="N", help="how many to run at once (default: one for each core)")
    add(
        "--retries", type=int, default=RETRIES, metavar="N", help="of a run that the host spoilt (default: %(default)s)"
    )
    add("--ray", metavar="ADDRESS", help="run them on this Ray cluster: HOST:PORT, or auto")
    add("--keep-changes", action="store_true", help="keep each job's changes to --cow folders, as a snapshot")
    add("--json", action="store_true", help="print the closing summary as JSON")
    flags.add_policy_flags(parser, default_profile="workspace")


def run(args: argparse.Namespace) -> int:
    if args.quiet:
        logging.getLogger("governor").setLevel(logging.ERROR)
    defaults = Defaults(flags.policy_from(args), command_flags.extra_env_from(args), args.agent)
    runner = choose_runner(
        defaults.policy,
        parallel=args.jobs,
        retries=args.retries,
        pool=flags.pool_from(args),
        backend=args.backend,
        ray=args.ray,
        keep_changes=args.keep_changes,
    )
    _check_out(args.out, args.job_file)
    summary = Summary()
    received: list[int] = []

    def count_stored(record: Record) -> None:
        if record["id"] in jobs:
            summary.add(record)

    with (
        open_jobs(args.job_file, defaults, args.out) as jobs,
        open_results(args.out, count_stored, defaults.policy) as results,
    ):
        if summary.count:
            results.refuse_edited(jobs)
            complain(f"{args.out} already has the results of {summary.count:,} of the {jobs.count:,} jobs.")
        try:
            with (
                _stop_on_signals(received),
                display.progress(summary, jobs.count) as advance,
                redirect_stdout(sys.stderr),  # Ray prints its news there, and stdout is the summary's
                closing(stream_to(results, jobs, runner)) as records,
            ):
                for record in records:
                    summary.add(record)
                    advance()
        except (KeyboardInterrupt, *EXPECTED) as error:
            interrupted = isinstance(error, KeyboardInterrupt)
            if not interrupted:
                complain(error)
            complain(f"stopped with {summary.count:,} of {jobs.count:,} jobs done. The same command runs the rest.")
            return 128 + (received[0] if received else signal.SIGINT) if interrupted else 1
    print(json.dumps(summary.to_dict()) if args.json else display.tables(summary.to_dict()))
    return 0


def _check_out(out: str, job_file: str) -> None:
    if out in ("", "-"):
        raise SandboxPolicyError("--out needs the name of a file, which the batch resumes from.")
    if os.path.exists(out) and os.path.exists(job_file) and os.path.samefile(out, job_file):
        raise SandboxPolicyError(f"--out {out} is the job file. Name another file for the results.")


@contextmanager
def _stop_on_signals(received: list[int]) -> Iterator[None]:
    """Treat them as Ctrl-C. The number can't ride on the exception, since Ray raises one of its own in its place."""

    def stop(number: int, frame: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    numbers = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
    # Under nohup, SIGHUP stays ignored.
    before = {number: signal.signal(number, stop) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
