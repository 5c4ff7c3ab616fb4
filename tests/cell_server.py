"""The cell API on loopback. Each cell is a real process."""

import contextlib
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

PATH = "/api/v1/cells"


class Cell:
    def __init__(self, name):
        self.name, self.command, self.suspended = name, ["sleep", "3600"], False
        self.process = subprocess.Popen(self.command)

    @property
    def is_alive(self):
        return self.process.poll() is None

    def kill(self):
        self.process.kill()
        self.process.wait()

    def set(self, suspend):
        if suspend:
            self.kill()
        elif self.suspended:
            self.process = subprocess.Popen(self.command)
            if self.command == ["false"]:
                self.process.wait()
        self.suspended = suspend

    def describe(self):
        health = [] if self.suspended else [{"type": "Healthy", "status": str(self.is_alive), "reason": None}]
        return {
            "apiVersion": "miles.io/v1",
            "kind": "Cell",
            "metadata": {"name": self.name, "labels": {}},
            "spec": {"suspend": self.suspended},
            "status": {"phase": "Suspended" if self.suspended else "Running", "conditions": health},
        }


class CellServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, names):
        super().__init__(("127.0.0.1", 0), Handler)
        self.cells = {name: Cell(name) for name in names}
        self.patches, self.lists = [], 0
        self.mischief = {"GET": [], "PATCH": []}  # each answers one request in place of the API
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()
        for cell in self.cells.values():
            cell.kill()

    def touched(self):
        return {name for name, _ in self.patches}

    def handle_error(self, request, address):
        """A client that gives up on a reply is expected."""


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if not self.misbehaves():
            assert self.path == PATH
            self.reply(200, {"kind": "CellList", "items": [cell.describe() for cell in self.server.cells.values()]})
            self.server.lists += 1

    def do_PATCH(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.misbehaves():
            return
        folder, _, segment = self.path.rpartition("/")
        if folder != PATH or "?" in segment or segment in (".", "..") or unquote(segment) not in self.server.cells:
            self.reply(404, {"kind": "Status", "reason": "NotFound"})
            return
        assert self.headers["Content-Type"] == "application/json" and body in ({"spec": {"suspend": s}} for s in (0, 1))
        cell = self.server.cells[unquote(segment)]
        cell.set(body["spec"]["suspend"])
        self.server.patches.append((cell.name, cell.suspended))
        self.reply(200, cell.describe())

    def misbehaves(self):
        with contextlib.suppress(IndexError):
            self.server.mischief[self.command].pop(0)(self)
            return True
        return False

    def reply(self, status, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def drip(self, start):
        self.wfile.write(start)
        while not self.server.closing.wait(0.02):
            self.wfile.write(b" ")

    def log_message(self, *arguments):
        pass
