"""Policies under which the fixture program is in view."""

import governor
from support.programs import FIXTURES


def strict(*writable):
    profile = governor.SANDBOX_STRICT
    return profile.replace(bind_ro=(*profile.bind_ro, FIXTURES), bind_rw=writable)


def hit_names(result):
    return {(hit.limit, hit.owner) for hit in result.hits}
