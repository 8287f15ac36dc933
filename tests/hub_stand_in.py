"""Just enough of the Hub's HTTP interface, on loopback, for the real client to create, upload and download.

`server.repos` holds the models and `server.datasets` the datasets, each as {id: {path: content}}. `server.fetched`
lists the paths of the datasets' files whose content was sent.

The token "good" may write to the models of the user "tester", and "read-only" to none. `server.private` has the ids of
the private models, and `server.commits` each model's files after each of its commits. A commit waits for
`server.may_commit`. Other revisions are in `server.repos` and `server.datasets` as ID@REVISION. While
`server.failures` has statuses, each request for a dataset fails with one. `server.asked` lists HEAD requests' paths.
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


def revision_of(files):
    return digest(b"".join(files.values()))


def commit_of(files):
    return digest(repr({path: digest(content) for path, content in files.items()}).encode())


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
        if self.token() not in ("good", "read-only"):
            return self.reply({"error": "Invalid token"}, 401)
        if self.path == "/api/repos/create":
            return self.create(json.loads(body))
        name, action = re.match(r"/api/models/([^/]+/[^/]+)/([\w-]+)/", self.path).groups()
        if not self.may_write(name):
            return self.reply({"error": "Forbidden"}, 403)
        if action == "lfs-files":
            self.server.deleted.setdefault(name, set()).update(json.loads(body)["deletions"]["sha"])
            return self.reply({})
        if action == "preupload":
            files = json.loads(body)["files"]
            return self.reply(
                {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
            )
        self.server.may_commit.wait()
        if self.server.refuse_commits:
            return self.reply({"error": "Storage is full"}, 403)
        files = [line["value"] for line in map(json.loads, body.splitlines()) if line["key"] == "file"]
        repos[name] = repos[name] | {file["path"]: base64.b64decode(file["content"]) for file in files}
        self.server.commits.setdefault(name, []).append(repos[name])
        return self.reply({"commitUrl": f"{self.server.url}/{name}/commit/0", "commitOid": revision_of(repos[name])})

    def token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ")

    def may_write(self, name):
        return self.token() == "good" and name.startswith("tester/")

    def create(self, request):
        name = f"{request.get('organization') or 'tester'}/{request['name']}"
        if not self.may_write(name):
            return self.reply({"error": "You don't have the rights to create a model under this namespace"}, 403)
        if name in self.server.repos:
            return self.reply({"error": "You already created this model repo", "url": f"{self.server.url}/{name}"}, 409)
        self.server.repos[name] = {}
        if request.get("private") or request.get("visibility") == "private":
            self.server.private.add(name)
        return self.reply({"url": f"{self.server.url}/{name}"})

    def files_at(self, name, revision):
        """A model's files at a branch, a tag or a commit, or None."""
        repos = self.server.repos
        if revision in (None, "main"):
            return repos[name]
        named = [files for key, files in repos.copy().items() if key.partition("@")[0] == name]
        by_commit = {revision_of(files): files for files in [*named, *self.server.commits.get(name, [])]}
        return repos.get(f"{name}@{revision}", by_commit.get(revision))

    def large_files(self, name):
        """Every version of a model's safetensors files that has not been deleted for good."""
        versions = {hashlib.sha256(c).hexdigest(): f for files in self.server.commits[name] for f, c in files.items()}
        return [
            {"fileOid": sha, "oid": sha[:40], "filename": file, "pushedAt": "2025-01-01T00:00:00.000Z", "size": 1}
            for sha, file in versions.items()
            if file.endswith(".safetensors") and sha not in self.server.deleted.get(name, ())
        ]

    def serve_dataset(self, query):
        found = re.fullmatch(
            r"(?:/api)?/datasets/([^/]+/[^/]+)(?:/(revision|tree|resolve|paths-info)/([^/]+)/?(.*))?",
            urlparse(self.path).path,  # still quoted, since a revision may hold a slash
        )
        if self.server.failures:
            return self.reply({"error": "Try again later"}, self.server.failures.pop())
        if not found or found[1] not in self.server.datasets:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        name, action, revision, path = (part and unquote(part) for part in found.groups())
        named = {key: files for key, files in self.server.datasets.copy().items() if key.partition("@")[0] == name}
        revisions = {key.partition("@")[2] or "main": files for key, files in named.items()}
        revisions |= {commit_of(files): files for files in named.values()}
        files = revisions.get(revision or "main")
        if files is None:
            return self.reply({"error": "Revision not found"}, 404, X_Error_Code="RevisionNotFound")
        commit = commit_of(files)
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
        (self.server.fetched if self.command == "GET" else self.server.asked).append(path)
        content, headers = files[path], {"ETag": f'"{digest(files[path])}"', "X_Repo_Commit": commit}
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self.reply(content[int(span[1]) : int(span[2] or len(content)) + 1], 206, **headers)
        return self.reply(content, **headers)

    def do_GET(self):
        path = unquote(urlparse(self.path).path)
        if path.startswith(("/api/datasets/", "/datasets/")):
            return self.serve_dataset(parse_qs(urlparse(self.path).query))
        if path == "/api/whoami-v2":
            is_known = self.token() in ("good", "read-only")
            return self.reply({"name": "tester"}) if is_known else self.reply({"error": "Invalid token"}, 401)
        if found := re.fullmatch(r"/api/models/(.+)/lfs-files", path):
            return self.reply(self.large_files(found[1]))
        if found := re.fullmatch(r"/api/models/(.+)/auth-check/write", path):
            return self.reply({}) if self.may_write(found[1]) else self.reply({"error": "Forbidden"}, 403)

        pattern = r"(?:/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?"
        found = re.fullmatch(pattern, urlparse(self.path).path)  # still quoted, since a revision may hold a slash
        if not found or found[1] not in self.server.repos:
            return self.reply({"error": "Repository not found"}, 404, X_Error_Code="RepoNotFound")
        name, action, revision, file = (part and unquote(part) for part in found.groups())
        files = self.files_at(name, revision)
        if files is None:
            return self.reply({"error": "Revision not found"}, 404, X_Error_Code="RevisionNotFound")
        commit = revision_of(files)
        if action in (None, "revision"):
            siblings = [{"rfilename": f} for f in files]
            return self.reply({"id": name, "sha": commit, "private": name in self.server.private, "siblings": siblings})
        if action == "tree":
            return self.reply([{"type": "file", "path": f, "size": len(c), "oid": digest(c)} for f, c in files.items()])
        if file not in files:
            return self.reply({}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=commit)
        return self.reply(files[file], ETag=f'"{digest(files[file])}"', X_Repo_Commit=commit)

    do_HEAD = do_GET


def start():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repos, server.refuse_commits, server.url = {}, False, f"http://127.0.0.1:{server.server_port}"
    server.datasets, server.fetched, server.asked, server.failures = {}, [], [], []
    server.private, server.commits, server.may_commit = set(), {}, threading.Event()
    server.deleted = {}  # for each model, the SHA-256 of each file that was deleted for good
    server.may_commit.set()
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server
