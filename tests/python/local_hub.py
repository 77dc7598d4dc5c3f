"""As much of the Hugging Face hub's HTTP interface as downloads use, on the loopback address."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


class LocalHub(ThreadingHTTPServer):
    """Serves `files` as both the model and the data set acme/things."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.files = {}
        self.faults = {}  # by file: what its next downloads suffer, "cut", "flip" or "deny"
        self.downloads = []  # (file, first byte)
        self.paths = []  # of every request


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        self.server.paths.append(path)
        if "/acme/things" not in path:
            self.reply(404, b"", {"X-Error-Code": "RepoNotFound"})
        elif match := re.search("/resolve/[^/]+/(.*)", path):
            self.send_file(match[1])
        elif "/tree/" in path:
            entries = [
                {"type": "file", "path": name, "size": len(body), "oid": COMMIT}
                for name, body in files.items()
            ]
            self.reply(200, json.dumps(entries).encode())
        else:
            facts = {
                "id": "acme/things",
                "sha": COMMIT,
                "siblings": [{"rfilename": n} for n in files],
            }
            self.reply(200, json.dumps(facts).encode())

    def send_file(self, name):
        body = self.server.files[name]
        headers = {"ETag": f'"{hashlib.sha256(body).hexdigest()}"', "X-Repo-Commit": COMMIT}
        if self.command == "HEAD":
            return self.reply(200, body, headers, sent=0)
        first = int(re.match(r"bytes=(\d+)", self.headers.get("Range", "bytes=0"))[1])
        self.server.downloads.append((name, first))
        fault = (self.server.faults.get(name) or [None]).pop(0)
        if fault == "deny":
            return self.reply(400, b"")
        if fault == "flip":
            body = body[:-1] + bytes([body[-1] ^ 1])
        if first > 0:
            headers["Content-Range"] = f"bytes {first}-{len(body) - 1}/{len(body)}"
        sent = len(body) - 1 if fault == "cut" else None
        return self.reply(206 if first > 0 else 200, body[first:], headers, sent)

    def reply(self, status, body, headers=None, sent=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:sent])
