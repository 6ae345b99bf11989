"""Property tests that try the same cases on every run, and that a loaded host can't fail."""

from hypothesis import HealthCheck, given, settings


def for_all(*strategies, examples=60, **named):
    quick = settings(
        derandomize=True, database=None, deadline=None, max_examples=examples, suppress_health_check=list(HealthCheck)
    )
    return lambda test: quick(given(*strategies, **named)(test))
