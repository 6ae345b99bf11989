"""A made-up internet for the namespace that `enter` makes. Every name and every address leads to these servers."""

import base64
import contextlib
import gzip
import hashlib
import http.server
import ipaddress
import json
import os
import select
import socket
import socketserver
import ssl
import struct
import subprocess
import threading
import time
from urllib.parse import parse_qs, urlsplit

import trustme
from websockets.sync.server import serve as serve_websockets

PUBLIC, OWN = "203.0.113.7", "198.51.100.1"
HTTP_PORTS, TLS_PORTS = (80, 8080), (443, 8443)
WS_PORT, WSS_PORT, UPSTREAM_PORT = 8081, 8444, 3128
BLOCK = hashlib.shake_128(b"block").digest(1_000_003)  # Its odd length shows up bytes that were lost or reordered.


class Internet:
    def __init__(self, folder):
        self.folder = folder
        self.ca_file = folder / "ca.pem"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        self.intermediate_file = folder / "intermediate.pem"
        intermediate = authority.create_child_ca()
        intermediate.cert_pem.write_to_path(self.intermediate_file)
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        names = ("allowed.test", "*.allowed.test", "other.test", "*.example.com")
        intermediate.issue_cert(*names).configure_cert(self.tls)
        self.reset()

    def reset(self):
        self.names = {}  # A name that isn't here has the address PUBLIC. A value may be a function.
        self.lookups = []
        self.connections = []  # The address and port that each one was made to.
        self.upstream_requests = []
        self.seen = []  # The headers of each request.
        self.body = b""  # What the page /body gives.
        self.paths = []  # The path and query of each request.
        self.key = None  # If it is set, a request over TLS must bring it, as a token, a password or `?key=`.
        self.commands, self.prompts = [], []  # What the scripted model is to ask for, and what it has been sent.
        self.upstream_takes_addresses = True
        self.go_on = threading.Event()
        self.client_left = threading.Event()

    def start(self):
        """The servers last as long as this process."""
        servers = [socketserver.ThreadingUDPServer(("127.0.0.1", 53), _Names), _Server(UPSTREAM_PORT, _Upstream)]
        servers += [_Server(port, _Site) for port in (*HTTP_PORTS, *TLS_PORTS)]
        servers += [
            serve_websockets(_echo, "0.0.0.0", WS_PORT),
            serve_websockets(_echo, "0.0.0.0", WSS_PORT, ssl=self.tls),
        ]
        for server in servers:
            server.internet = self
            server.daemon_threads = True
            threading.Thread(target=server.serve_forever, daemon=True).start()
        return self


class _Names(socketserver.BaseRequestHandler):
    def handle(self):
        query, sock = self.request
        labels, at = [], 12
        while size := query[at]:
            labels.append(query[at + 1 : at + 1 + size].decode())
            at += 1 + size
        name, kind = ".".join(labels), int.from_bytes(query[at + 1 : at + 3])
        self.server.internet.lookups.append(name)
        found = self.server.internet.names.get(name, [PUBLIC])
        found = found(kind) if callable(found) else found
        packed = [ipaddress.ip_address(text).packed for text in found or ()]
        packed = [data for data in packed if len(data) == {1: 4, 28: 16}.get(kind)]
        head = query[:2] + struct.pack("!5H", 0x8183 if found is None else 0x8180, 1, len(packed), 0, 0)
        records = [struct.pack("!HHHIH", 0xC00C, kind, 1, 0, len(data)) + data for data in packed]
        sock.sendto(head + query[12 : at + 5] + b"".join(records), self.client_address)


class _Server(socketserver.ThreadingTCPServer):
    address_family = socket.AF_INET6
    request_queue_size = 2048

    def __init__(self, port, handler):
        super().__init__(("::", port), handler)

    def verify_request(self, request, _):
        address, port = request.getsockname()[:2]
        self.internet.connections.append((address.removeprefix("::ffff:"), port))
        return True

    def finish_request(self, request, client):
        with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
            if self.server_address[1] in TLS_PORTS:
                request = stack.enter_context(self.internet.tls.wrap_socket(request, server_side=True))
            super().finish_request(request, client)


class _Site(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.internet = self.server.internet
        self.internet.seen.append(dict(self.headers))
        self.internet.paths.append(self.path)
        if self.internet.key and self.server.server_address[1] in TLS_PORTS and not self.has_key():
            self.body()
            return self.reply(b"", 401, WWW_Authenticate='Basic realm="test"')
        _, first, *rest = urlsplit(self.path).path.split("/")
        getattr(self, f"page_{first}", self.page_files)(*rest)
        return None

    def has_key(self):
        kind, _, token = self.headers.get("Authorization", "").partition(" ")
        given = base64.b64decode(token).decode().partition(":")[2] if kind == "Basic" else token
        in_query = parse_qs(urlsplit(self.path).query).get("key", [])
        return self.internet.key in (given, self.headers.get("X-Api-Key"), *in_query)

    do_HEAD = do_POST = do_PUT = do_GET

    def head(self, status=200, **headers):
        self.send_response(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def reply(self, body, status=200, **headers):
        self.head(status, Content_Length=len(body), **headers)
        if self.command != "HEAD":
            self.wfile.write(body)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def page_hello(self):
        self.reply(b"hello")

    def page_echo(self):
        digest = hashlib.sha256(self.body()).hexdigest()
        self.reply(json.dumps({"path": self.path, "headers": dict(self.headers), "sha256": digest}).encode())

    def page_blocks(self, count, framing="length"):
        framings = {"length": {"Content_Length": int(count) * len(BLOCK)}, "chunks": {"Transfer_Encoding": "chunked"}}
        self.head(**framings.get(framing, {"Connection": "close"}))
        for _ in range(int(count) * (self.command != "HEAD")):
            (self.chunk if framing == "chunks" else self.wfile.write)(BLOCK)
        if framing == "chunks":
            self.chunk(b"")

    def page_cut(self, framing):
        self.head(**({"Content_Length": 100_000} if framing == "length" else {"Transfer_Encoding": "chunked"}))
        self.chunk(b"the start")
        self.close_connection = True

    def page_body(self, framing, coding="identity"):
        """It sends `internet.body` as it is, whatever the client has asked for."""
        body = self.internet.body
        framings = {"length": {"Content_Length": len(body)}, "chunks": {"Transfer_Encoding": "chunked"}}
        self.head(Content_Encoding=coding, **framings.get(framing, {"Connection": "close"}))
        for at in range(0, len(body), 50_000):
            (self.chunk if framing == "chunks" else self.wfile.write)(body[at : at + 50_000])
        if framing == "chunks":
            self.chunk(b"")

    def page_slow(self):
        """A short reply with a length, whose end waits for the test."""
        go_on = self.internet.go_on
        self.head(Content_Length=12)
        self.wfile.write(b"first\n")
        go_on.wait()
        self.wfile.write(b"second")

    def page_early(self):
        self.reply(b"too large", 413, Connection="close")
        while self.rfile.read1():
            pass

    def page_moved(self, host, scheme="http"):
        self.reply(b"", 302, Location=f"{scheme}://{host}/hello")

    def page_repeat(self, how):
        """It repeats the Authorization header in the reply's head and body."""
        text = self.headers["Authorization"]
        body = f"<{text}>".encode()
        self.send_response(200, text)
        self.send_header("X-Repeated", text)
        if how == "chunks":
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for byte in body:
                self.chunk(bytes([byte]))
                time.sleep(0.002)
            return self.chunk(b"")
        if how in ("gzip", "br"):
            self.send_header("Content-Encoding", how)
            body = gzip.compress(body)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return self.wfile.write(body)

    def page_v1(self, *_):
        """A model's API, in OpenAI's format."""
        self.internet.prompts.append(self.body().decode())
        function = {"name": "bash", "arguments": json.dumps({"command": self.internet.commands.pop(0)})}
        call = {"id": f"call-{len(self.internet.prompts)}", "type": "function", "function": function}
        message = {"role": "assistant", "content": "Next step.", "tool_calls": [call]}
        answer = {"id": "1", "model": "scripted", "choices": [{"message": message, "finish_reason": "tool_calls"}]}
        self.reply(json.dumps(answer).encode(), Content_Type="application/json")

    def page_events(self):
        """The second event waits for the test, which has by then seen the first."""
        go_on = self.internet.go_on
        self.head(Content_Type="text/event-stream", Transfer_Encoding="chunked")
        self.chunk(b"data: first\n\n")
        go_on.wait()
        self.chunk(b"data: second\n\n")
        self.chunk(b"")

    def page_silence(self):
        client_left = self.internet.client_left
        self.head(Transfer_Encoding="chunked")
        self.chunk(b"waiting\n")
        with contextlib.suppress(OSError):
            self.rfile.read(1)
        client_left.set()
        self.close_connection = True

    def page_git(self, *parts):
        variables = {
            "GIT_PROJECT_ROOT": str(self.internet.folder),
            "GIT_HTTP_EXPORT_ALL": "1",
            "PATH_INFO": "/" + "/".join(parts),
            "QUERY_STRING": urlsplit(self.path).query,
            "REQUEST_METHOD": self.command,
            "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            "PATH": os.environ["PATH"],
        }
        output = subprocess.check_output(["git", "http-backend"], input=self.body(), env=variables)
        head, _, body = output.partition(b"\r\n\r\n")
        self.reply(body, **dict(line.split(": ", 1) for line in head.decode().splitlines()))

    def page_files(self, *_):
        path = self.internet.folder / urlsplit(self.path).path.strip("/")
        kind = "text/html" if path.is_dir() else "application/octet-stream"
        path = path / "index.html" if path.is_dir() else path
        self.reply(*((path.read_bytes(),) if path.exists() else (b"", 404)), Content_Type=kind)


class _Upstream(http.server.BaseHTTPRequestHandler):
    """The proxy of a company's network. It wants the password `se:cret`, and knows every name."""

    def log_message(self, *_):
        pass

    def is_allowed(self):
        self.server.internet.upstream_requests.append((self.command, self.path))
        if self.headers["Proxy-Authorization"] != "Basic bWU6c2U6Y3JldA==":
            self.send_error(407)
        elif self.path[0].isdigit() and not self.server.internet.upstream_takes_addresses:
            self.send_error(403)
        else:
            return True
        return False

    def do_CONNECT(self):
        if self.is_allowed():
            self.send_response(200)
            self.end_headers()
            self.relay(int(self.path.rpartition(":")[2]), b"")

    def do_GET(self):
        if self.is_allowed():
            url = urlsplit(self.path)
            self.relay(url.port or 80, f"GET {url.path} HTTP/1.0\r\nHost: {url.netloc}\r\n\r\n".encode())

    def relay(self, port, start):
        with socket.create_connection((PUBLIC, port)) as far:
            far.sendall(start)
            other = {far: self.connection, self.connection: far}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(65536):
                other[source].sendall(data)


def _echo(websocket):
    for message in websocket:
        is_asked = message == "repeat"
        websocket.send(list(websocket.request.headers["Authorization"]) if is_asked else message)
