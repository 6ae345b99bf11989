"""Fitting an agent's profile to this host, the caller's variables and the folder that it is to work in."""

from __future__ import annotations

import glob
import hashlib
import os
import re
import sys

from governor._agents import installation
from governor._agents.keys import AgentKeys
from governor._policy.binds import ProfilePattern, holds
from governor.errors import SandboxNotAvailable, SandboxPolicyError
from governor.policy import SandboxPolicy, writable_binds

_MOST_CHARACTERS_OF_A_PART = 40


def fitted(policy: SandboxPolicy, keys: AgentKeys, profile_name: str) -> SandboxPolicy:
    if sys.platform != "linux":
        raise SandboxNotAvailable("A profile for a coding agent needs Linux, since it isolates the agent.")
    policy = _with_provider(policy, keys)
    if keys.program and not policy.image:
        policy = installation.bound_in(policy, keys.program, keys.program_folders, keys.program_files)
    if keys.program_settings:
        policy = _with_settings(policy, keys.program_settings)
    if keys.hide_untracked:
        policy = _hiding_untracked(policy, keys.hide_untracked)
    if keys.home_per_folder:
        policy = policy.replace(home=_home_name(policy, keys.program or profile_name))
    return policy


def _with_provider(policy: SandboxPolicy, keys: AgentKeys) -> SandboxPolicy:
    """A key's hosts are allowed even if it isn't set, since the agent's own login leads to the same ones."""
    hosts = [*policy.allow_hosts, *keys.provider_hosts]
    given = {*dict(policy.env), *dict(policy.secrets)}
    secrets = list(policy.secrets)
    for name, its_hosts in keys.provider_keys:
        hosts += its_hosts
        if os.environ.get(name) and name not in given:
            secrets.append((name, its_hosts))
        given.add(name)  # A profile's own hosts for a key replace those of its base.
    if policy.deny_network:
        return policy.replace(allow_hosts=tuple(dict.fromkeys(hosts)), secrets=secrets)
    if secrets:
        raise SandboxPolicyError(
            f"deny_network = false leaves no way to keep {secrets[0][0]} from the agent. "
            'Write allow_hosts = ["*"] instead.'
        )
    return policy


def _with_settings(policy: SandboxPolicy, settings: tuple[tuple[str, str], ...]) -> SandboxPolicy:
    """The first file for a place wins. A relative name is that of a file beside the built-in profiles."""
    places = dict(policy.bind_at)
    for place, name in settings:
        if place not in places.values():
            places[os.path.join(os.path.dirname(__file__), os.path.expanduser(name))] = place
    added = [file for file in places if file not in dict(policy.bind_at)]
    return policy.replace(bind_ro=(*policy.bind_ro, *added), bind_at=places)


def _hiding_untracked(policy: SandboxPolicy, names: tuple[str, ...]) -> SandboxPolicy:
    from governor._agents.untracked import untracked_files

    paths = [path for folder in writable_binds(policy) for path in untracked_files(os.path.realpath(folder), names)]
    patterns = [ProfilePattern(glob.escape(path)) for path in paths]
    return policy.replace(hide=tuple(dict.fromkeys((*policy.hide, *patterns))))


def _home_name(policy: SandboxPolicy, agent: str) -> str:
    """The folder's identity counts too, so that another project at the same path gets another home."""
    from governor._changes.checkouts import identity_of

    binds = [os.path.realpath(bind) for bind in writable_binds(policy)]
    if not binds:
        raise SandboxPolicyError("home_per_folder needs a folder in bind_cow or bind_rw. Add one, or name a home.")
    folder = _checkout_among(binds)
    digest = hashlib.sha256(os.fsencode(f"{agent}\0{folder}\0{identity_of(folder)}")).hexdigest()
    words = re.findall(r"[A-Za-z0-9][A-Za-z0-9_.-]*", f"{agent} {os.path.basename(folder)}")
    return "-".join([*(word[:_MOST_CHARACTERS_OF_A_PART] for word in words[:2]), digest[:10]])


def _checkout_among(binds: list[str]) -> str:
    """The nearest that holds the current folder, or else the first. Another may be a cache that all checkouts share."""
    try:
        here = os.getcwd()
    except FileNotFoundError:
        return binds[0]
    return max((bind for bind in binds if holds(bind, here)), key=len, default=binds[0])
