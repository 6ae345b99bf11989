"""Docker's Engine API, translated to sandboxes, networks and the store. docs/docker.md says what it serves.

`engine.Engine` owns everything. A module named `*_routes` reads requests and writes answers, and the others do the
work. A container is a `record.Record`, which holds a sandbox while it runs and a snapshot while it is stopped.
"""
