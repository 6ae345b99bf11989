import socket

from governor._engine.engine import _listener_at


def test_a_client_may_connect_before_the_engine_serves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with _listener_at("socket") as listener, socket.socket(socket.AF_UNIX) as client:
        client.connect("socket")
        client.sendall(b"early")
        with listener.accept()[0] as connection:
            assert connection.recv(5) == b"early"
