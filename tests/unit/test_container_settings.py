"""From Docker's settings to a policy."""

import pytest

from governor._engine.config import config_from
from governor._engine.errors import BadRequest
from governor._engine.settings import CONTAINER_DEFAULTS, translate

MIB = 1 << 20
IMAGE = {"Entrypoint": ["wrap"], "Cmd": ["usual"], "Env": ["A=image", "B=image"]}


def translated(pool_bytes=1024 * MIB, **host_config):
    return translate(config_from({}, IMAGE, "a" * 64), host_config, CONTAINER_DEFAULTS, pool_bytes)


@pytest.mark.parametrize(
    ("host_config", "fields"),
    [
        ({}, {"memory_bytes": 512 * MIB, "memory_reserved_bytes": 32 * MIB, "kill_on": ()}),
        ({"Memory": 16 * MIB}, {"memory_bytes": 16 * MIB, "memory_reserved_bytes": 16 * MIB, "swap_bytes": 0}),
        ({"Memory": 64 * MIB, "MemorySwap": 96 * MIB}, {"swap_bytes": 32 * MIB}),
        ({"Memory": 64 * MIB, "MemorySwap": -1}, {"swap_bytes": None}),
        ({"NanoCpus": 1_500_000_000}, {"cpu_cores": 1.5}),
        ({"CpuQuota": 25_000, "CpusetCpus": "0-2,5"}, {"cpu_cores": 0.25}),
        ({"PidsLimit": -1, "Devices": [], "Privileged": False}, {"nproc": 4096}),
        ({"Ulimits": [{"Name": "nofile", "Soft": 100, "Hard": 200}]}, {"nofile": 100}),
    ],
)
def test_limits_become_the_policys(host_config, fields):
    policy = translated(**host_config).policy
    assert {name: getattr(policy, name) for name in fields} == fields


def test_a_limit_above_the_pools_is_lowered_with_a_warning_and_is_not_the_containers_own():
    assert translated(Memory=1024 * MIB).asked_for == {"memory"}
    policy, asked_for, (warning,) = translated(Memory=2048 * MIB)
    assert (policy.memory_bytes, asked_for) == (1024 * MIB, set())
    assert "Memory" in warning


@pytest.mark.parametrize(
    ("host_config", "named"),
    [
        ({"Memory": MIB}, "6MB"),
        ({"Memory": 64 * MIB, "MemorySwap": 32 * MIB}, "memoryswap"),
        ({"CpusetCpus": "all"}, "CpusetCpus"),
        ({"SecurityOpt": ["apparmor=mine"]}, "apparmor=mine"),
        ({"Ulimits": ["nofile"]}, "Ulimits"),
        ({"AutoRemove": True, "RestartPolicy": {"Name": "always"}}, "AutoRemove"),
    ],
)
def test_a_setting_that_cannot_be_met_is_named(host_config, named):
    with pytest.raises(BadRequest, match=named):
        translated(**host_config)


@pytest.mark.parametrize(
    ("body", "entrypoint", "command"),
    [
        ({}, ["wrap"], ["usual"]),
        ({"Cmd": ["own"]}, ["wrap"], ["own"]),
        ({"Entrypoint": "other"}, ["other"], None),
        ({"Entrypoint": [""], "Cmd": ["own"]}, None, ["own"]),
    ],
)
def test_the_clients_program_is_laid_over_the_images(body, entrypoint, command):
    config = config_from(body | {"Env": ["A=own"]}, IMAGE, "a" * 64)
    assert (config["Entrypoint"], config["Cmd"], config["Env"]) == (entrypoint, command, ["A=own", "B=image"])
