"""What passes through the proxy arrives whole, and as it comes."""

import hashlib
import json
import os
import socket
import threading
import time

import pytest

from network.inside import fates, printed
from network.internet import BLOCK, PUBLIC

QUIET_S = int(os.environ.get("QUIET_SECONDS", 0))


@pytest.fixture
def box(sandbox):
    return sandbox("allowed.test:*")


def test_a_download_is_whole_in_every_framing(box):
    for options in ("http://", "--http1.0 http://", "https://"):
        for framing in ("length", "chunks", "close"):
            result = box.run(f"curl -sS {options}allowed.test/blocks/8/{framing} | sha256sum")
            assert result.stdout.split()[0].decode() == hashlib.sha256(BLOCK * 8).hexdigest(), (options, framing)


def test_an_upload_is_whole_in_every_framing(box):
    box.write("data", BLOCK * 3)
    for options in ("-T data", "-T - <data", "-H Expect: --data-binary @data"):
        for scheme in ("http", "https"):
            result = box.run(f"curl -sS --expect100-timeout 600 {options} {scheme}://allowed.test/echo")
            assert json.loads(result.stdout)["sha256"] == hashlib.sha256(BLOCK * 3).hexdigest(), (options, scheme)


def test_a_connection_is_kept_for_the_next_request(box):
    urls = ["http://allowed.test/blocks/1", "http://allowed.test/hello", "http://allowed.test/blocks/1"]
    for options in ("", "--head"):
        command = f"curl -sS {options} -w '%{{num_connects}} ' " + " ".join(f"-o /dev/null {url}" for url in urls)
        assert box.run(command).stdout == b"1 0 0 "


def test_a_response_that_is_cut_off_does_not_pass_for_a_whole_one(box):
    for command in ("http://allowed.test/cut/length", "http://allowed.test/cut/chunks"):
        assert box.run(f"curl -s {command}").exit_code in (18, 56), command


def test_a_reply_that_comes_before_the_end_of_an_upload_is_delivered(box):
    box.write("data", BLOCK * 20)
    assert box.run("curl -s -H Expect: -T data http://allowed.test/early").stdout == b"too large"
    assert b"allow_hosts" in box.run("curl -s -H Expect: -T data http://other.test/").stdout


@pytest.mark.timeout(QUIET_S + 300)
def test_events_come_as_they_are_sent_however_long_the_stream_is_quiet(box, internet):
    command = "curl -sSN {}://allowed.test/events"
    with box.start(command.format("http")) as plain, box.start(command.format("https")) as secure:
        assert plain.stdout.readline() == secure.stdout.readline() == b"data: first\n"
        time.sleep(QUIET_S)
        internet.go_on.set()
        for client in (plain, secure):
            assert client.stdout.read() == b"\ndata: second\n\n" and client.wait().ok


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_a_server_learns_that_its_client_has_left(box, internet, scheme):
    with box.start(f"curl -sSN {scheme}://allowed.test/silence") as command:
        command.stdout.readline()
        assert not internet.client_left.is_set()
    assert internet.client_left.wait(30)


def test_a_client_may_finish_sending_before_the_reply(box):
    code = """
        sock = send(get("/blocks/2"))
        sock.shutdown(socket.SHUT_WR)
        print(hashlib.sha256(everything(sock).partition(b"\\r\\n\\r\\n")[2]).hexdigest())
    """
    assert printed(box, code) == [hashlib.sha256(BLOCK * 2).hexdigest()]


def test_a_server_may_speak_first_and_finish_sending_before_its_client(box):
    heard = []

    def greet():
        with server.accept()[0] as connection:
            connection.sendall(b"greeting")
            connection.shutdown(socket.SHUT_WR)
            heard.append(connection.makefile("rb").read())

    with socket.create_server((PUBLIC, 0)) as server:
        greeter = threading.Thread(target=greet, daemon=True)
        greeter.start()
        code = f"""
            sock = send(b"", port={server.getsockname()[1]})
            print(everything(sock).decode())
            sock.sendall(b"answer")
        """
        assert printed(box, code) == ["greeting"]
        greeter.join(30)
    assert heard == [b"answer"]


def test_the_next_address_is_tried_when_one_is_down(box, internet):
    internet.names["allowed.test"] = ["2001:db8::7", "203.0.113.7"]  # The WebSocket server has no IPv6.
    assert fates(box, ("allowed.test", 8081)) == ["426"]
