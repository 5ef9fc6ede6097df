"""A Hugging Face hub and its CDN on two loopback ports.

with Hub() as hub:
    commit = hub.publish("owner/name", {"config.json": b"{}"})
    subprocess.run([...], env=hub.environment(tmp_path))
    assert hub.downloads() == ["config.json"]
"""

import hashlib
import io
import os
import re
import threading
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote

LARGE_SUFFIXES = (".safetensors", ".zip")


@dataclass
class Request:
    method: str
    file: str
    revision: str
    at_cdn: bool
    authorization: str | None
    range: str | None
    status: int = 0


@dataclass
class Fault:
    """Spoils the next `times` replies about `file`, other than redirects that the client follows."""

    file: str
    method: str = "GET"
    times: int = 1
    status: int | None = None
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes | None = None
    cut_after: int | None = None  # bytes of the body
    stall: bool = False  # silence instead of closing, after `cut_after` bytes or before the headers


Reply = tuple[int, dict[str, str], bytes]


def blob_hash(file: str, content: bytes) -> str:
    if file.endswith(LARGE_SUFFIXES):
        return hashlib.sha256(content).hexdigest()
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def wikitext_archive(text: str) -> dict[str, bytes]:
    """The files of "datasets/ggml-org/ci", with parts of this text as the splits."""
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as splits:
        for split, part in {"test": text[:30000], "train": text[30000:], "valid": text[50000:]}.items():
            splits.writestr(f"wikitext-2-raw/wiki.{split}.raw", part)
    return {"wikitext-2-raw-v1.zip": archive.getvalue()}


class Hub:
    def __init__(self) -> None:
        self.requests: list[Request] = []
        self.faults: list[Fault] = []
        self.gated: dict[str, str] = {}  # repository: the token that opens it
        self.renamed: dict[str, str] = {}  # old name: new name
        self.mirror = False  # answer directly, with bare 403s and 404s
        self._commits: dict[str, dict[str, str]] = {}  # repository: revision: commit
        self._files: dict[str, Mapping[str, bytes]] = {}
        self._closing = threading.Event()
        self._servers = [self._listen(at_cdn) for at_cdn in (False, True)]
        self.url, self.cdn_url = (f"http://127.0.0.1:{server.server_port}" for server in self._servers)

    def __enter__(self) -> "Hub":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """From now on the hub is unreachable."""
        self._closing.set()
        for server in self._servers:
            server.shutdown()
            server.server_close()

    def publish(self, repo: str, files: Mapping[str, bytes] | Path, ref: str = "main") -> str:
        """Points `ref` at a new commit of these files or this folder. A data set is "datasets/OWNER/NAME"."""
        if isinstance(files, Path):
            files = {path.name: path.read_bytes() for path in files.iterdir() if path.is_file()}
        commit = ref if len(ref) == 40 else hashlib.sha1(b"%d" % len(self._files)).hexdigest()
        self._files[commit] = files
        self._commits.setdefault(repo, {}).update({ref: commit, commit: commit})
        return commit

    def environment(self, home: Path) -> dict[str, str]:
        """This process's environment, with this hub, a private cache, and none of the user's hub settings."""
        hidden = re.compile("HF_|HUGGING|TRANSFORMERS_OFFLINE|.*_proxy$", re.IGNORECASE)
        kept = {name: value for name, value in os.environ.items() if not hidden.match(name)}
        return kept | {"HF_ENDPOINT": self.url, "HF_HOME": str(home)}

    def downloads(self) -> list[str]:
        """The files whose content was sent, in order."""
        return [request.file for request in self.requests if request.method == "GET" and request.status in (200, 206)]

    def _answer(self, request: Request, repo: str, redirected: bool) -> Reply:
        tail = f"{quote(request.revision, safe='')}/{quote(request.file)}"
        if repo in self.renamed:
            return 307, {"Location": f"/{self.renamed[repo]}/resolve/{tail}"}, b""
        if repo not in self._commits:
            return self._refuse(403 if self.mirror else 401, "RepoNotFound")
        if repo in self.gated and not request.at_cdn and request.authorization != f"Bearer {self.gated[repo]}":
            return self._refuse(403 if request.authorization else 401, "GatedRepo")
        commit = self._commits[repo].get(request.revision)
        if commit is None:
            return self._refuse(404, "RevisionNotFound")
        content = self._files[commit].get(request.file)
        if content is None:
            return self._refuse(404, "EntryNotFound", {"X-Repo-Commit": commit})

        etag = f'"{blob_hash(request.file, content)}"'
        if not (self.mirror or redirected):
            location = f"/api/resolve-cache/{repo}/resolve/{commit}/{quote(request.file)}"
            headers = {"X-Repo-Commit": commit, "X-Linked-Etag": etag, "Location": location}
            if request.file.endswith(LARGE_SUFFIXES):
                return 302, headers | {"Location": self.cdn_url + location, "X-Linked-Size": str(len(content))}, b""
            return 307, headers, b""
        headers = {"ETag": '"not-the-hash"'} if request.at_cdn else {"ETag": etag, "X-Repo-Commit": commit}
        if not request.range:
            return 200, headers, content
        first = int(request.range.removeprefix("bytes=").rstrip("-"))
        return 206, headers | {"Content-Range": f"bytes {first}-{len(content) - 1}/{len(content)}"}, content[first:]

    def _refuse(self, status: int, code: str, headers: dict[str, str] | None = None) -> Reply:
        return status, {} if self.mirror else {"X-Error-Code": code, **(headers or {})}, b"refused"

    def _take_fault(self, request: Request) -> Fault:
        for fault in self.faults:
            if fault.times > 0 and (fault.file, fault.method) == (request.file, request.method):
                fault.times -= 1
                return fault
        return Fault(request.file)

    def _serve(self, handler: BaseHTTPRequestHandler, at_cdn: bool) -> None:
        match = re.fullmatch("(/api/resolve-cache)?/(.+?)/resolve/([^/]+)/(.+)", handler.path)
        if not match:
            return handler.send_error(404)
        redirected, repo, revision, file = match.groups()
        sent = handler.headers
        request = Request(
            handler.command, unquote(file), unquote(revision), at_cdn, sent["Authorization"], sent["Range"]
        )
        status, headers, body = self._answer(request, repo, bool(redirected))
        # A HEAD ends at the redirect that tells what it came for: a branch's commit, or a large file's size.
        is_final = "Location" not in headers or (request.method == "HEAD" and (status == 302 or len(revision) != 40))
        fault = self._take_fault(request) if is_final else Fault(file)
        if fault.status:
            status, headers = fault.status, {}
        body = body if fault.body is None else fault.body
        request.status = status
        self.requests.append(request)

        if not fault.stall or fault.cut_after is not None:
            handler.send_response_only(status)
            for name, value in ({"Content-Length": str(len(body))} | headers | fault.headers).items():
                handler.send_header(name, value)
            handler.end_headers()
            if request.method == "GET":
                handler.wfile.write(body[: fault.cut_after])
        if fault.stall:
            self._closing.wait()
        handler.close_connection |= fault.stall or fault.cut_after is not None

    def _listen(self, at_cdn: bool) -> ThreadingHTTPServer:
        serve = self._serve

        class Handler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def handle(self) -> None:
                with suppress(ConnectionError):
                    super().handle()

            def do_GET(self) -> None:
                serve(self, at_cdn)

            do_HEAD = do_GET

        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        return server
