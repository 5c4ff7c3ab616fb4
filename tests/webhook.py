"""A webhook on loopback, for Apprise's json:// URLs."""

import contextlib
import http.server
import json
import threading
import types

SECRET = "s3cr3t-t0k3n"


@contextlib.contextmanager
def webhook(status=200):
    """Yields its `address`, a `url` that holds `SECRET`, and the `posts` that it has had."""
    posts = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        address = f"127.0.0.1:{server.server_port}"
        try:
            yield types.SimpleNamespace(address=address, url=f"json://me:{SECRET}@{address}/{SECRET}", posts=posts)
        finally:
            server.shutdown()
