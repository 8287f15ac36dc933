"""Just enough of the Hub's HTTP interface, on loopback, for the real client to create, upload and download.

`server.repos` holds the models and `server.datasets` the datasets, each as {id: {path: content}}. `server.fetched`
lists the paths of the datasets' files whose content was sent.
"""

import base64
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import PurePosixPath
from urllib.parse import parse_qs, unquote, urlparse


def digest(content):
    return hashlib.sha1(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in (headers | {"Content_Length": len(body)}).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_POST(self):
        body, repos = self.rfile.read(int(self.headers["Content-Length"])), self.server.repos
        if self.path.startswith("/api/datasets/"):
            return self.serve_dataset(parse_qs(body.decode()))
        if self.path == "/api/validate-yaml":
            return self.reply({})
        if self.headers.get("Authorization") != "Bearer good":
            return self.reply({"error": "Invalid token"}, 401)
        if self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'tester'}/{request['name']}"
            repos.setdefault(name, {})
            return self.reply({"url": f"{self.server.url}/{name}"})
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/(\w+)/", self.path).groups()
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        if self.server.refuse_commits:
            return self.reply({"error": "Storage is full"}, 403)
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repos[name][line["value"]["path"]] = base64.b64decode(line["value"]["content"])
        return self.reply({"commitUrl": f"{self.server.url}/{name}/commit/0", "commitOid": self.revision(name)})

    def revision(self, name):
        return digest(b"".join(self.server.repos[name].values()))

    def serve_dataset(self, query):
        found = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve|paths-info)/[^/]+/?(.*))?",
            unquote(urlparse(self.path).path),
        )
        if not found or found[1] not in self.server.datasets:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        name, action, path = found.groups()
        files = self.server.datasets[name]
        commit = digest(repr(files).encode())
        if action in (None, "revision"):
            return self.reply({"id": name, "sha": commit, "siblings": [{"rfilename": file} for file in files]})

        folders = {str(parent) for file in files for parent in PurePosixPath(file).parents[:-1]}
        entries = {folder: {"type": "directory", "path": folder, "oid": commit} for folder in folders}
        entries |= {f: {"type": "file", "path": f, "size": len(c), "oid": digest(c)} for f, c in files.items()}
        if action == "paths-info":
            return self.reply([entries[asked] for asked in query["paths"] if asked in entries])
        if action == "tree" and (not path or path in folders):
            below = [entry for entry in entries if entry.startswith(f"{path}/" if path else "")]
            is_recursive = query.get("recursive", [""])[0].lower() in ("true", "1")
            return self.reply([entries[e] for e in below if is_recursive or e.rpartition("/")[0] == path])
        if action == "tree" or path not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        if self.command == "GET":
            self.server.fetched.append(path)
        return self.reply(files[path], ETag=f'"{digest(files[path])}"', X_Repo_Commit=commit)

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        if path.startswith(("/api/datasets/", "/datasets/")):
            return self.serve_dataset(parse_qs(urlparse(self.path).query))
        found = re.match(r"(?:/api/models)?/([^/]+/[^/]+)/(revision|tree|resolve)/[^/]+/?(.*)", path)
        if not found or found[1] not in self.server.repos:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        name, action, file = found.groups()
        files = self.server.repos[name]
        if action == "revision":
            return self.reply({"id": name, "sha": self.revision(name), "siblings": [{"rfilename": f} for f in files]})
        if action == "tree":
            return self.reply([{"type": "file", "path": f, "size": len(c), "oid": digest(c)} for f, c in files.items()])
        if file not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=self.revision(name))
        return self.reply(files[file], ETag=f'"{digest(files[file])}"', X_Repo_Commit=self.revision(name))

    do_HEAD = do_GET


def start():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repos, server.refuse_commits, server.url = {}, False, f"http://127.0.0.1:{server.server_port}"
    server.datasets, server.fetched = {}, []
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
