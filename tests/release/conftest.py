from pathlib import Path

import pytest
from service.conftest import cli, state  # noqa: F401 - They are fixtures.

RELEASES = sorted(Path(__file__).parent.glob("[0-9]*"))


@pytest.fixture(params=RELEASES, ids=lambda folder: folder.name)
def samples(request):
    """The folder of each release in turn."""
    return request.param
