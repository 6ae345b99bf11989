"""An HTTPS server that demands a key. It poses as the caller's proxy too, so that nothing leaves the loopback."""

import contextlib
import http.server
import ssl
import threading

from support import insides

HOST = "203.0.113.7"
ASK = f'curl -sS -H "X-Key: $KEY" https://{HOST}/$0'


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_CONNECT(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        with contextlib.suppress(OSError), self.server.tls.wrap_socket(self.connection, server_side=True) as inner:
            _Handler(inner, self.client_address, self.server)

    def do_GET(self):
        """The path says which value is due. The reply repeats the one that came."""
        key = self.headers["X-Key"]
        self.wfile.write(f"HTTP/1.0 200 OK\r\n\r\n{key == value(self.path[1:])} {key}".encode())

    def log_message(self, *_):
        pass


def value(number):
    return f"the-key-{number}-of-the-soak"


def start(folder):
    """Gives the variables that lead a caller to it."""
    authority, certificate = insides.new_certificates(HOST)
    (folder / "ca.pem").write_bytes(authority)
    (folder / "server.pem").write_bytes(certificate)
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
    server.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.tls.load_cert_chain(folder / "server.pem")
    threading.Thread(target=server.serve_forever, daemon=True).start()
    proxy = f"http://127.0.0.1:{server.server_port}"
    return {"https_proxy": proxy, "no_proxy": "localhost", "SSL_CERT_FILE": str(folder / "ca.pem"), "KEY": value(0)}
