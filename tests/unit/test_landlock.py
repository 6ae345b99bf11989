"""The ruleset and the filter for each ABI. This kernel acts as an older one for a ruleset that handles less."""

import os
import struct
import subprocess

import pytest
from support.host import landlock_abi
from support.places import Places, expected_under_landlock

from governor._isolation import seccomp
from governor._isolation.landlock import rules, ruleset
from governor._linux import calls

ALLOW, EPERM, EACCES, ENOSYS = 0x7FFF0000, 0x50001, 0x5000D, 0x50026
# From the kernel's tables, and not from the code under test.
ARM64 = {"audit": 0xC00000B7, "openat": 56, "truncate": 45, "socket": 198, "socketpair": 199, "kill": 129, "read": 63}
X86_64 = {"audit": 0xC000003E, "openat": 257, "truncate": 76, "socket": 41, "socketpair": 53, "kill": 62, "read": 0}


def worked(argv, **options):
    return set(subprocess.run(argv, stdout=subprocess.PIPE, text=True, check=True, **options).stdout.split())


@pytest.mark.parametrize("deny_network", [True, False])
@pytest.mark.parametrize("abi", [abi for abi in (1, 2, 3, 5, 6, 9) if abi <= landlock_abi()])
def test_each_abi_refuses_all_that_is_outside(tmp_path, abi, deny_network):
    program, allowed = rules.build(os.uname().machine, abi, deny_network, (), ()), ruleset.Ruleset(abi)

    def confine():
        calls.drop_capabilities()
        allowed.apply()
        seccomp.install(program)

    with Places(tmp_path) as places:
        for path in ("/usr", "/lib", "/etc/ld.so.cache", places.read_only):
            allowed.allow(path, ruleset.READ)
        allowed.allow(places.writable, ruleset.WRITE)
        found = worked(places.argv, preexec_fn=confine)
        allowed.close()
        assert found == expected_under_landlock(abi, deny_network)
        assert places.are_untouched()


def test_every_attempt_works_without_isolation(tmp_path):
    with Places(tmp_path) as places:
        found = worked(places.argv)
        on_files = {name.partition(":")[2] for name in expected_under_landlock(9, False) if ":" in name}
        assert found >= {f"{place}:{verb}" for place in ("read-only", "outside") for verb in on_files}
        assert found >= expected_under_landlock(9, False) | {"symlink", "bus", "abstract"}
        assert not places.are_untouched()


def verdict(program, audit, number, *arguments):
    """Interpret the filter, so that the one for another architecture is tested too."""
    data = struct.pack("<IIQ6q", number, audit, 0, *arguments, *[0] * (6 - len(arguments)))
    instructions, at, loaded = list(struct.iter_unpack("<HBBI", program)), 0, 0
    while True:
        code, if_true, if_false, operand = instructions[at]
        at += 1
        if code == 0x06:
            return operand
        if code == 0x20:
            loaded = struct.unpack_from("<I", data, operand)[0]
        elif code == 0x05:
            at += operand
        elif code == 0x54:
            loaded &= operand
        else:
            at += if_true if {0x15: loaded == operand, 0x35: loaded >= operand}[code] else if_false


@pytest.mark.parametrize(("name", "numbers"), [("aarch64", ARM64), ("x86_64", X86_64)])
def test_the_filter_refuses_the_same_calls_on_both_architectures(name, numbers):
    program = rules.build(name, 2, True, ("keyring",), (4242,))

    def call(name, *arguments):
        return verdict(program, numbers["audit"], numbers[name], *arguments)

    assert [call("socket", family) for family in (1, 2, 10, 40, 16)] == [EACCES] * 4 + [ALLOW]
    assert call("socket", 1 << 32 | 2) == call("truncate") == call("openat", 0, 0, 0o1000) == EACCES
    assert call("socketpair", 1) == call("read") == call("openat", 0, 0, 0o1101) == call("openat") == ALLOW
    assert [call("kill", pid) for pid in (-1, 4242, 4243, 0, -4243)] == [EPERM, EPERM, ALLOW, ALLOW, ALLOW]
    assert verdict(program, numbers["audit"], 425) == verdict(program, numbers["audit"], 437) == ENOSYS
    # The same call from a 32-bit program, and through x32.
    assert verdict(program, 0x40000003, 359, 2) == verdict(program, numbers["audit"], 0x40000000 | 41, 2) == ENOSYS


@pytest.mark.parametrize(
    ("name", "audit", "kills", "fcntl", "ioctl", "prlimit", "keyctl"),
    [
        ("aarch64", ARM64["audit"], (129, 130, 131, 138, 240), 25, 29, 261, 219),
        ("x86_64", X86_64["audit"], (62, 200, 234, 129, 297), 72, 16, 302, 250),
    ],
)
def test_no_call_can_signal_a_spared_process_or_group(name, audit, kills, fcntl, ioctl, prlimit, keyctl):
    program = rules.build(name, 2, True, ("keyring",), (0, -4242, *range(5000, 6000)))

    def call(*arguments):
        return verdict(program, audit, *arguments)

    for target, expected in ((5000, EPERM), (5999, EPERM), (-4242, EPERM), (6000, ALLOW), (-6000, ALLOW)):
        assert {call(fcntl, 3, 8, target), *(call(number, target) for number in (*kills, prlimit))} == {expected}
    assert call(kills[0], 0) == call(fcntl, 3, 15) == call(ioctl, 3, 0x8901) == call(ioctl, 3, 0x8902) == EPERM
    assert call(fcntl, 3, 8, 0) == call(fcntl, 3, 0, 5000) == call(prlimit, 0) == call(ioctl, 3, 0x5401) == ALLOW
    assert call(424) == call(keyctl) == ENOSYS
