"""Miles' cell API on loopback, with a real process for each cell.

It follows `miles/utils/ft_utils/` and `miles/ray/train/cell.py` in radixark/miles:

- `spec.suspend` reports whether the cell is stopped. Miles stops a cell whose workers have died, so a crashed cell
  looks exactly like one that an operator suspended.
- A cell that runs but misses its heartbeats is Running, with `Healthy=False`.
- A resumed cell is first Pending, with no `Healthy` condition.
- Suspending a stopped cell does nothing, and neither does resuming one that runs.
"""

import contextlib
import json
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

PATH = "/api/v1/cells"


class Cell:
    def __init__(self, name):
        self.name = name
        self.crashes_at_start = False
        self.resumes_to_lose = 0  # this many resumes are acknowledged, and then not carried out
        self.misses_heartbeats = False
        self.is_pending = False
        self.process = subprocess.Popen(["sleep", "3600"])

    @property
    def is_alive(self):
        return self.process.poll() is None

    def crash(self):
        self.process.kill()
        self.process.wait()

    def suspend(self):
        self.is_pending = False
        self.crash()

    def resume(self):
        if self.resumes_to_lose > 0:
            self.resumes_to_lose -= 1
        elif not self.is_alive and not self.is_pending:
            self.misses_heartbeats = False
            self.is_pending = True
            if not self.crashes_at_start:
                self.process = subprocess.Popen(["sleep", "3600"])

    def describe(self):
        phase = "Pending" if self.is_pending else "Running" if self.is_alive else "Suspended"
        conditions = [{"type": "Allocated", "status": str(phase == "Running"), "reason": None}]
        if phase == "Running":
            conditions.append({"type": "Healthy", "status": str(not self.misses_heartbeats), "reason": None})
        return {
            "apiVersion": "miles.io/v1",
            "kind": "Cell",
            "metadata": {"name": self.name, "labels": {"miles.io/cell-type": "actor"}},
            "spec": {"suspend": phase == "Suspended"},
            "status": {"phase": phase, "conditions": conditions},
        }


class CellServer(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, names):
        super().__init__(("127.0.0.1", 0), CellHandler)
        self.cells = {name: Cell(name) for name in names}
        self.lock = threading.Lock()  # Miles serves its requests one at a time, on an event loop
        self.patches = []  # (name, suspend) of each PATCH that was accepted
        self.list_count = 0
        self.faults = {"GET": [], "PATCH": []}  # functions, each of which answers one request in place of the API
        self.closing = threading.Event()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()
        for cell in self.cells.values():
            cell.suspend()

    def touched(self):
        return {name for name, _ in self.patches}

    def calls_to(self, cell):
        return ["suspend" if suspend else "resume" for name, suspend in self.patches if name == cell.name]

    def handle_error(self, request, address):
        """A client that gives up on a reply is expected, so print no traceback."""


class CellHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.play_fault():
            return
        assert self.path == PATH
        with self.server.lock:
            items = [cell.describe() for cell in self.server.cells.values()]
            for cell in self.server.cells.values():
                cell.is_pending = False  # Miles starts a pending cell at its next training step
        self.reply(200, {"apiVersion": "miles.io/v1", "kind": "CellList", "items": items})
        self.server.list_count += 1

    def do_PATCH(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.play_fault():
            return
        parent, _, segment = self.path.rpartition("/")
        if parent != PATH or "?" in segment or segment in (".", "..") or unquote(segment) not in self.server.cells:
            self.reply(404, {"kind": "Status", "reason": "NotFound"})
            return
        assert self.headers["Content-Type"] == "application/json"
        assert body in ({"spec": {"suspend": True}}, {"spec": {"suspend": False}})
        cell = self.server.cells[unquote(segment)]
        with self.server.lock:
            if body["spec"]["suspend"]:
                cell.suspend()
            else:
                cell.resume()
            self.server.patches.append((cell.name, body["spec"]["suspend"]))
        self.reply(200, cell.describe())

    def play_fault(self):
        """Answers with the next queued fault, and says whether there was one."""
        with contextlib.suppress(IndexError):
            self.server.faults[self.command].pop(0)(self)
            return True
        return False

    def reply(self, status, body):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def trickle(self, start):
        """Sends the start of a reply, and then a byte now and then for ever."""
        self.wfile.write(start)
        while not self.server.closing.wait(0.02):
            self.wfile.write(b" ")

    def log_message(self, *arguments):
        pass
