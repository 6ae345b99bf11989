import getpass
import mimetypes
import multiprocessing
import platform
import socket
import ssl
import zoneinfo

import pytest


@pytest.mark.parametrize("count", range(1, 5))
def test_a_pool_of_processes(count):
    with multiprocessing.Pool(count) as pool:
        assert pool.map(abs, [-1, -2]) == [1, 2]


def test_a_server_on_loopback():
    with socket.create_server(("localhost", 0)) as server:
        socket.create_connection(server.getsockname()).close()


def test_what_the_standard_library_reads_from_the_system():
    assert getpass.getuser() and platform.freedesktop_os_release()["ID"]
    assert socket.getservbyname("https") == 443 and socket.getprotobyname("tcp") == 6
    assert mimetypes.guess_type("a.deb")[0]
    assert ssl.create_default_context().get_ca_certs() and zoneinfo.ZoneInfo("UTC")
