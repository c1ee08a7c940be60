"""A stand-in for the Hugging Face Hub: as much of its HTTP interface as the real client uses, LFS included."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import yaml

WRITER, READER = "hf_mayWriteToTheStandIn", "hf_mayOnlyRead"
OWNER = "ada"
REPO = r"([\w.-]+/[\w.-]+)"


@dataclass
class Repo:
    private: bool
    files: dict = field(default_factory=dict)
    commits: int = 0

    @property
    def sha(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class Refusal(Exception):
    pass


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.blobs, self.received = {}, {}, []
        self.broken = None
        """The route at which the connection drops."""


class Handler(BaseHTTPRequestHandler):
    ROUTES = (
        ("whoami", "/api/whoami-v2"),
        ("create", "/api/repos/create"),
        ("validate", "/api/validate-yaml"),
        ("auth_check", f"/api/models/{REPO}/auth-check/write"),
        ("settings", f"/api/models/{REPO}/settings"),
        ("preupload", f"/api/models/{REPO}/preupload/main"),
        ("commit", f"/api/models/{REPO}/commit/main"),
        ("tree", f"/api/models/{REPO}/tree/\\w+"),
        ("info", f"/api/models/{REPO}(?:/revision/\\w+)?"),
        ("batch", f"/{REPO}\\.git/info/lfs/objects/batch"),
        ("blob", "/blobs/(\\w+)"),
        ("resolve", f"/{REPO}/resolve/\\w+/(.+)"),
    )

    def serve(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.received.append(self.body)
        self.extra, status, path = {}, 200, unquote(urlsplit(self.path).path)
        routes = [(name, match) for name, pattern in self.ROUTES if (match := re.fullmatch(pattern, path))]
        try:
            if not routes:
                raise Refusal(404, "NoRoute")
            name, match = routes[0]
            if name == self.server.broken:
                return
            reply = getattr(self, name)(*match.groups())
        except Refusal as refusal:
            status, code = refusal.args
            reply, self.extra = {"error": code}, {"X-Error-Code": code}
        reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(reply), **self.extra}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def log_message(self, *_):
        pass

    @property
    def token(self):
        return self.headers.get("Authorization", "").removeprefix("Bearer ")

    def whoami(self):
        if self.token not in (WRITER, READER):
            raise Refusal(401, "Unauthorized")
        role = "write" if self.token == WRITER else "read"
        return {"name": OWNER, "orgs": [], "auth": {"accessToken": {"role": role}}}

    def auth_check(self, name):
        if self.whoami()["auth"]["accessToken"]["role"] != "write" or not name.startswith(f"{OWNER}/"):
            raise Refusal(403, "Forbidden")
        return {}

    def repo(self, name):
        repo = self.server.repos.get(name)
        if repo is None or (repo.private and self.token not in (WRITER, READER)):
            raise Refusal(404, "RepoNotFound")
        return repo

    def create(self):
        asked = json.loads(self.body)
        name = f"{asked['organization']}/{asked['name']}"
        self.auth_check(name)
        self.server.repos[name] = Repo(asked.get("private") or asked.get("visibility") == "private")
        return {"url": f"{self.server.url}/{name}"}

    def settings(self, name):
        asked = json.loads(self.body)
        self.repo(name).private = asked.get("private") or asked.get("visibility") == "private"
        return {}

    def validate(self):
        yaml.safe_load(json.loads(self.body)["content"].split("---\n")[1])
        return {}

    def preupload(self, name):
        self.auth_check(name)
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = {path: "lfs" if path.endswith((".safetensors", ".png", ".gguf")) else "regular" for path in paths}
        return {"files": [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]}

    def batch(self, name):
        objects = json.loads(self.body)["objects"]
        uploads = [{"actions": {"upload": {"href": f"{self.server.url}/blobs/{each['oid']}"}}} for each in objects]
        return {"transfer": "basic", "objects": [each | upload for each, upload in zip(objects, uploads, strict=True)]}

    def blob(self, oid):
        assert hashlib.sha256(self.body).hexdigest() == oid
        self.server.blobs[oid] = self.body
        return {}

    def commit(self, name):
        self.auth_check(name)
        repo = self.repo(name)
        for line in map(json.loads, self.body.splitlines()):
            kind, value = line["key"], line["value"]
            if kind == "file":
                repo.files[value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                repo.files[value["path"]] = self.server.blobs[value["oid"]]
            elif kind == "deletedFile":
                del repo.files[value["path"]]
        repo.commits += 1
        return {"commitUrl": f"{self.server.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha}

    def info(self, name):
        repo = self.repo(name)
        return {
            "id": name,
            "sha": repo.sha,
            "private": repo.private,
            "siblings": [{"rfilename": n} for n in repo.files],
        }

    def tree(self, name):
        files = self.repo(name).files.items()
        return [{"type": "file", "path": n, "size": len(b), "oid": hashlib.sha1(b).hexdigest()} for n, b in files]

    def resolve(self, name, path):
        repo = self.repo(name)
        if path not in repo.files:
            raise Refusal(404, "EntryNotFound")
        self.extra = {"X-Repo-Commit": repo.sha, "ETag": f'"{hashlib.sha1(repo.files[path]).hexdigest()}"'}
        return repo.files[path]
