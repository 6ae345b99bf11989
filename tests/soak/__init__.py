"""Many mixed runs while Governor's own processes are killed, systemd is reloaded and the state folder fills up.

    conductor ── callers, forked: they take job numbers, and report how each job went
        │           └── Governor's templates, keepers, anchors and agents
        ├── the service
        └── the holder of the state folder's tmpfs

The conductor is a subreaper, so all of these stay its descendants, and it kills nothing else. The seed fixes the jobs
and the order of the blows. Where a blow lands is up to the scheduler.
"""
