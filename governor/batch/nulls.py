"""Jobs in which `null` lifts a limit of the batch's. A table's export writes one for every empty cell."""

from __future__ import annotations

import logging

from governor.batch.job import Job


class LiftedLimits:
    def __init__(self) -> None:
        self._jobs = 0
        self._fields: set[str] = set()

    def count(self, job: Job) -> None:
        self._jobs += bool(job.lifted_by_null)
        self._fields.update(job.lifted_by_null)

    def warn(self) -> None:
        if self._jobs:
            logging.getLogger("governor").warning(
                "In %s of the jobs, null lifts %s. To keep the batch's value, leave the key out. To lift it with no "
                'warning, write "none".',
                f"{self._jobs:,}",
                " or ".join(sorted(self._fields)),
            )
