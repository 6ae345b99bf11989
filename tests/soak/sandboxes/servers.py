"""The soak's own listeners. One poses as the caller's proxy, so that nothing leaves the loopback."""

import contextlib
import http.server
import socketserver
import ssl
import threading

from support import insides

KEYED_HOST = "203.0.113.7"  # It serves HTTPS, and demands a key.
GREETING_HOSTS = ("203.0.113.8", "203.0.113.9")
GREETING_PORT = 7
GREETING = b"hello\n"


class _Greeter(socketserver.BaseRequestHandler):
    def handle(self):
        """The connection lasts until the other side ends it."""
        with contextlib.suppress(OSError):
            self.request.sendall(GREETING)
            self.request.recv(1)


class _Proxy(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        if not self.path.startswith(f"{KEYED_HOST}:"):
            _Greeter(self.connection, self.client_address, self.server)
            return
        with contextlib.suppress(OSError), self.server.tls.wrap_socket(self.connection, server_side=True) as inner:
            _Proxy(inner, self.client_address, self.server)

    def do_GET(self):
        """The path says which value is due. The reply repeats the one that came."""
        key = self.headers["X-Key"]
        self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{key == key_number(self.path[1:])} {key}".encode())

    def log_message(self, *_):
        pass


class Servers:
    def __init__(self, folder):
        authority, certificate = insides.new_certificates(KEYED_HOST)
        (folder / "ca.pem").write_bytes(authority)
        (folder / "server.pem").write_bytes(certificate)
        self._servers = [_started(handler) for handler in (_Proxy, _Greeter, _Greeter)]
        proxy, *greeters = self._servers
        proxy.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        proxy.tls.load_cert_chain(folder / "server.pem")
        self.host_ports = [greeter.server_address[1] for greeter in greeters]
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        # These lead a caller to the servers.
        self.variables = {
            "http_proxy": url,
            "https_proxy": url,
            "no_proxy": "localhost",
            "SSL_CERT_FILE": str(folder / "ca.pem"),
            "KEY": key_number(0),
        }

    def close(self):
        for server in self._servers:
            server.shutdown()
            server.server_close()


def key_number(number):
    return f"the-key-{number}-of-the-soak"


def _started(handler):
    server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler)
    server.daemon_threads = True
    threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
    return server
