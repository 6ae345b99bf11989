"""The helper processes that start, watch and end runs. docs/architecture.md says what each is for.

    caller ── template ─┬─ keeper ── command                      a one-off run with no isolation
                        └─ keeper ── spawner ─┬─ command ...      every other box
                                              └─ init ── orphans  under bubblewrap

The template is started once for a caller, chooses the backend, and forks a keeper on request. A keeper serves one box
at a time, and is reused. Each is small and has one thread, so it can fork safely whatever the caller is like.

The template holds the keeper's end of the caller's socket too, and lets go only when it has cleaned up after that
keeper. So when the caller reads the end of the stream, the box is gone.
"""
