"""A fake Cloud Storage server on loopback, with one bucket in memory. It has what gcsfs and TensorStore use."""

import itertools
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit

BUCKET = "bucket"
_ROUTE = re.compile(r"(?:/upload|/download)?/storage/v1/b/([^/]+)(/o)?/?([^/]*)(?:/rewriteTo/b/[^/]+/o/(.*))?")


class Refused(Exception):
    """Makes the server answer with an error. Its arguments are the HTTP status and the message."""


class BucketServer(ThreadingHTTPServer):
    """`hook(verb, name)` runs before each "read", "write" and "delete" of an object."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.objects = {}
        self.hook = lambda verb, name: None
        self._generations = {}
        self._counter = itertools.count(2)
        self._lock = threading.Lock()

    def environment(self):
        """Returns the variables that point every client at this server, and stop it from looking for credentials."""
        return {
            "STORAGE_EMULATOR_HOST": f"http://{self.address}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{self.address}",
            "TENSORSTORE_GCS_HTTP_VERSION": "v1",
            "TENSORSTORE_GCS_BACKEND": "gcs",  # else Orbax asks Google what kind of bucket it is
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",  # and so does gcsfs
            "GCSFS_NO_TELEMETRY": "true",
            "no_proxy": "127.0.0.1",
            **dict.fromkeys(["GCE_METADATA_ROOT", "GCE_METADATA_HOST", "GCE_METADATA_IP"], self.address),
        }

    def answer(self, method, url, headers, body):
        query, route = dict(parse_qsl(url.query)), _ROUTE.fullmatch(url.path)
        if not route or route[1] != BUCKET:
            raise Refused(404, "no such bucket")
        name = unquote(route[3])
        if not route[2]:
            return 200, {"name": BUCKET}, {}
        if method == "DELETE":
            self.hook("delete", name)
            self._get(name)
            self.objects.pop(name, None)
            return 204, b"", {}
        if route[4]:
            return 200, {"done": True, "resource": self._put(unquote(route[4]), self._get(name), query)}, {}
        if method != "GET":
            return self._upload(url, query, body)
        return self._download(name, query, headers) if name else (200, self._list(query), {})

    def _get(self, name):
        if (content := self.objects.get(name)) is None:
            raise Refused(404, "No such object")
        return content

    def _put(self, name, content, query):
        self.hook("write", name)
        with self._lock:
            self._match(name, query)
            self.objects[name], self._generations[name] = content, next(self._counter)
            return self._describe(name, content)

    def _generation(self, name):
        return str(self._generations.get(name, 1) if name in self.objects else 0)

    def _match(self, name, query):
        if query.get("ifGenerationMatch") not in (None, self._generation(name)):
            raise Refused(412, "another generation")

    def _describe(self, name, content):
        times = dict.fromkeys(["timeCreated", "updated"], "2020-01-01T00:00:00.000Z")
        return {"bucket": BUCKET, "name": name, "size": str(len(content)), "generation": self._generation(name)} | times

    def _list(self, query):
        prefix, items, folders = query.get("prefix", ""), [], set()
        for name, content in sorted(self.objects.copy().items()):
            head, slash, _ = name.removeprefix(prefix).partition("/")
            if name.startswith(prefix) and slash and query.get("delimiter"):
                folders.add(f"{prefix}{head}/")
            elif name.startswith(prefix):
                items.append(self._describe(name, content))
        return {"items": items, "prefixes": sorted(folders)}

    def _upload(self, url, query, body):
        if query["uploadType"] == "resumable":  # the tests' files fit in one piece
            name = query.get("name") or json.loads(body)["name"]
            return 200, b"", {"Location": f"http://{self.address}{url.path}?uploadType=media&name={name}"}
        if query["uploadType"] == "multipart":
            _, about, body = re.split(rb"\r?\n\r?\n", body, maxsplit=2)
            query["name"] = json.JSONDecoder().raw_decode(about.decode())[0]["name"]
            body = re.sub(rb"\r?\n--[^\n]*--\s*\Z", b"", body)
        return 200, self._put(query["name"], body, query), {}

    def _download(self, name, query, headers):
        self.hook("read", name)
        content = self._get(name)
        self._match(name, query)
        if query.get("alt") != "media":
            return 200, self._describe(name, content), {}
        extra = {"x-goog-generation": self._generation(name)}
        if not (span := re.fullmatch(r"bytes=(\d+)-(\d*)", headers.get("Range", ""))):
            return 200, content, extra
        start = int(span[1])
        part = content[start : int(span[2] or len(content)) + 1]
        return 206, part, extra | {"Content-Range": f"bytes {start}-{start + len(part) - 1}/{len(content)}"}


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            status, reply, headers = self.server.answer(self.command, urlsplit(self.path), self.headers, body)
        except Refused as refusal:
            status, message = refusal.args
            reply, headers = {"error": {"code": status, "message": message}}, {}
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for key, value in (headers | {"Content-Length": len(content)}).items():
            self.send_header(key, value)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_GET

    def log_message(self, *arguments):
        pass
