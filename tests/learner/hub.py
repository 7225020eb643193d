"""A Hub on loopback that serves some folders, or fails in one of several ways."""

import hashlib
import http.server
import json
import threading
from urllib.parse import unquote, urlsplit

COMMIT = "1234567890" * 4


class Hub(http.server.ThreadingHTTPServer):
    """``failure`` is ``None``, ``"hangs up"`` or a status."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.models, self.asked, self.failure = {}, [], None
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        if self.server.failure == "hangs up":
            return
        if self.server.failure:
            return self.answer(self.server.failure)
        path = unquote(urlsplit(self.path).path).removeprefix("/api/models")
        owner, name, kind, _, *rest = (*path.strip("/").split("/"), "", "", "")
        if (folder := self.server.models.get(f"{owner}/{name}")) is None:
            return self.answer(404, **{"X-Error-Code": "RepoNotFound"})
        files = {
            file.relative_to(folder).as_posix(): file.read_bytes()
            for file in folder.rglob("*")
            if file.is_file()
        }
        ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
        if kind == "resolve":
            if (file := "/".join(filter(None, rest))) not in files:
                return self.answer(404, **{"X-Error-Code": "EntryNotFound"})
            return self.answer(200, files[file], ETag=f'"{ids[file]}"')
        content = {"id": f"{owner}/{name}", "sha": COMMIT}
        content["siblings"] = [{"rfilename": file} for file in files]
        if kind == "tree":
            content = [
                {"type": "file", "path": file, "size": len(data), "oid": ids[file]}
                for file, data in files.items()
            ]
        self.answer(200, json.dumps(content).encode())

    do_HEAD = do_GET

    def answer(self, status, data=b"", **headers):
        self.send_response(status)
        headers |= {"Content-Length": len(data), "X-Repo-Commit": COMMIT}
        for name, value in headers.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(data if self.command == "GET" else b"")

    def log_message(self, *_):
        pass
