"""A scripted model, which speaks just enough of Anthropic's, OpenAI's and Google's streaming APIs.

It stands at the providers' real names, in the namespace that `tests/network/enter` makes, with an authority of its own.
"""

import dataclasses
import http.server
import json
import os
import socket
import ssl
import threading

import trustme

ADDRESS = "203.0.113.7"
OTHER_HOST = "packages.example.com"
HOSTS = (
    *("api.anthropic.com", "platform.claude.com", "api.openai.com", "chatgpt.com"),
    *("generativelanguage.googleapis.com", "models.opencode.ai", OTHER_HOST),
)


@dataclasses.dataclass
class Turn:
    """When the user says `prompt`, the model runs `command`, and then says `answer`."""

    prompt: str
    command: str
    answer: str
    conversation: str = ""  # The request that brought the command's output.


class Model:
    def __init__(self, folder):
        self.turn = None
        self.keys = set()  # Each value of a header that carries a key.
        self.bodies = []
        self.ca_file = folder / "ca.pem"
        authority = trustme.CA()
        authority.cert_pem.write_to_path(self.ca_file)
        self.tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        authority.issue_cert(*HOSTS).configure_cert(self.tls)

    def start(self):
        """The server lasts as long as this process."""
        with open("/dev/shm/hosts", "a") as hosts:  # In the namespace, this is /etc/hosts.
            hosts.write(f"{ADDRESS} {' '.join(HOSTS)}\n")
        server = _Server((ADDRESS, 443), _Handler)
        server.model = self
        threading.Thread(target=server.serve_forever, daemon=True).start()
        return self

    def reply_to(self, body, shell_tool):
        """A command to run, or else a text to say. Agents also ask a model for titles and the like, with no tools."""
        turn = self.turn
        if not (turn and turn.prompt in body and f'"{shell_tool}"' in body):
            return None, "Ready."
        mark = f"# for: {turn.prompt}"
        if mark not in body:
            return f"{turn.command} {mark}", None
        turn.conversation = body
        return None, turn.answer


class _Server(http.server.ThreadingHTTPServer):
    def server_bind(self):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self.socket.bind(self.server_address)  # The usual way also looks up the address's name.

    def finish_request(self, request, client_address):
        try:
            with self.model.tls.wrap_socket(request, server_side=True) as secured:
                super().finish_request(secured, client_address)
        except OSError:
            pass  # The agent has hung up.


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, format, *args):
        print("model:", self.headers["Host"], format % args)

    def do_GET(self):
        if self.headers["Host"] == OTHER_HOST:
            self._send(200, "text/plain", "a-package-arrived")
        elif self.path.endswith("/hello"):  # Claude Code's first start asks whether the provider can be reached.
            self._send(200, "application/json", "{}")
        else:  # 426 tells a client that tried a WebSocket to use plain requests.
            self._send(426 if self.headers["Upgrade"] else 404, "application/json", "{}")

    def do_POST(self):
        model = self.server.model
        body = self._read_body().decode(errors="replace")
        model.bodies.append(body)
        model.keys.update(filter(None, map(self.headers.get, ("x-api-key", "Authorization", "x-goog-api-key"))))
        path = self.path.partition("?")[0]
        if path.endswith("/messages"):
            tool = "bash" if '"bash"' in body and '"Bash"' not in body else "Bash"
            self._stream(_anthropic_events(tool, *model.reply_to(body, tool)))
        elif path.endswith("/responses"):
            self._stream(_openai_events(*model.reply_to(body, "exec")))
        elif path.endswith(":streamGenerateContent"):
            self._stream([_google_reply(*model.reply_to(body, "run_shell_command"))])
        else:
            self._send(404, "application/json", "{}")

    def _read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return self.rfile.read(int(self.headers["Content-Length"] or 0))
        body = b""
        while True:
            size = int(self.rfile.readline(), 16)
            body += self.rfile.read(size)
            self.rfile.readline()
            if not size:
                return body

    def _stream(self, events):
        text = ""
        for event in events:
            if "type" in event:
                text += f"event: {event['type']}\n"
            text += f"data: {json.dumps(event)}\n\n"
        self._send(200, "text/event-stream", text)

    def _send(self, status, kind, text):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())


def _new_id(prefix):
    return f"{prefix}_{os.urandom(8).hex()}"


def _anthropic_events(tool, command, text):
    usage = {"input_tokens": 10, "output_tokens": 10}
    message = {"id": _new_id("msg"), "type": "message", "role": "assistant", "model": "scripted", "content": []}
    if command:
        block = {"type": "tool_use", "id": _new_id("toolu"), "name": tool, "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": command, "description": "A step"})}
    else:
        block = {"type": "text", "text": ""}
        delta = {"type": "text_delta", "text": text}
    return [
        {"type": "message_start", "message": message | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "tool_use" if command else "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


def _openai_events(command, text):
    if command:
        # Codex gives its model one tool, which runs JavaScript that calls the others.
        arguments = json.dumps({"cmd": command, "yield_time_ms": 30_000})
        script = f"text(await tools.exec_command({arguments}))"
        item = {"type": "custom_tool_call", "call_id": _new_id("call"), "name": "exec", "input": script}
    else:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
    response = {"id": _new_id("resp")}
    return [
        {"type": "response.created", "response": response},
        {"type": "response.output_item.done", "item": item | {"id": _new_id("item")}},
        {"type": "response.completed", "response": response},
    ]


def _google_reply(command, text):
    part = {"functionCall": {"name": "run_shell_command", "args": {"command": command}}} if command else {"text": text}
    return {"candidates": [{"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}]}
