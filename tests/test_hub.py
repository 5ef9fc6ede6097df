"""The hub client against a loopback hub, with huggingface_hub as the truth about the cache."""

import fcntl
import io
import json
import random
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest
from conftest import ROOT
from hub_server import Fault, Hub, blob_hash
from huggingface_hub import _CACHED_NO_EXIST, scan_cache_dir, try_to_load_from_cache
from program import SMALL as SMALL_JOB

CONFIG, TOKENIZER, WEIGHTS, ALL = 1, 2, 4, 7
NAME = "acme/tiny"
TOKEN = "hf_notARealToken"
SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
TENSORS = random.Random(0).randbytes(200_000)
SMALL = {"config.json": b'{"model_type": "llama"}', "tokenizer.json": b'{"model": {}}'}
MODEL = SMALL | {SINGLE: TENSORS}
AT_ONCE = {"Retry-After": "0"}


def index_of(*shards):
    return json.dumps({"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}).encode()


SHARDED = SMALL | {
    INDEX: index_of("a.safetensors", "more/b c.safetensors", "a.safetensors"),
    "a.safetensors": TENSORS[:1000],
    "more/b c.safetensors": TENSORS[1000:],
}

PYTORCH = SMALL | {"pytorch_model.bin": TENSORS}
OLDEST = {
    "config.json": b"{}",
    "tokenizer.model": b"pieces",
    "tokenizer_config.json": b"{ }",
    "pytorch_model.bin.index.json": index_of("a.bin", "b.bin"),
    "a.bin": TENSORS[:1000],
    "b.bin": TENSORS[1000:],
}


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


class Client:
    def __init__(self, build, hub, folder):
        self.tool, self.folder = build / "tool-hub", folder
        self.env = hub.environment(folder / "home")
        self.cache = folder / "home/hub"
        self.repo = self.cache / "models--acme--tiny"
        self.partial = self.repo / f"blobs/{blob_hash(SINGLE, TENSORS)}.incomplete"

    def start(self, *words, **options):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([self.tool, *map(str, words)], env=self.env, cwd=self.folder, **pipes, **options)

    def finish(self, process, exit_code=0):
        output, self.said = process.communicate(timeout=30)
        assert process.returncode == exit_code, self.said
        assert TOKEN not in output + self.said
        return output

    def fetch(self, name=NAME, parts=ALL):
        """The files of the fetched folder."""
        folder, self.commit = self.finish(self.start("model", name, parts)).splitlines()
        self.snapshot = Path(folder)
        return files_in(self.folder / folder)

    def refusal(self, exit_code, name=NAME, **options):
        self.finish(self.start("model", name, ALL, **options), exit_code)
        (line,) = self.said.splitlines()
        return line

    def leave_partial(self, content):
        self.partial.parent.mkdir(parents=True)
        self.partial.write_bytes(content)


@pytest.fixture
def hub():
    with Hub() as hub:
        hub.publish(NAME, MODEL)
        yield hub


@pytest.fixture
def client(build, hub, tmp_path):
    return Client(build, hub, tmp_path)


def ranges(hub):
    return [request.range for request in hub.requests if request.at_cdn]


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("files", [MODEL, SHARDED, PYTORCH, OLDEST], ids=["single", "sharded", "pytorch", "oldest"])
def test_downloads_once_then_asks_once_or_never(hub, client, files, mirror):
    hub.mirror = mirror
    commit = hub.publish(NAME, files | {"README.md": b"unwanted"})
    assert client.fetch() == files
    assert client.commit == commit
    assert sorted(hub.downloads()) == sorted(files)
    assert {request.revision for request in hub.requests[1:]} == {commit}
    for name, requests in [(NAME, 1), (f"{NAME}@{commit}", 0)]:
        hub.requests.clear()
        assert client.fetch(name) == files
        assert len(hub.requests) == requests


def test_fetches_only_the_parts_asked_for(hub, client):
    assert set(client.fetch(parts=TOKENIZER)) == {"tokenizer.json"}
    assert set(client.fetch(parts=CONFIG)) == set(SMALL)
    assert client.fetch(parts=WEIGHTS) == MODEL


def test_prefers_safetensors_and_tokenizer_json(hub, client):
    hub.publish(NAME, OLDEST | PYTORCH | SHARDED)
    assert client.fetch() == SHARDED


def test_a_tokenizer_alone_may_be_sentencepiece(hub, client):
    hub.publish(NAME, OLDEST)
    assert set(client.fetch(parts=TOKENIZER)) == {"tokenizer.model", "tokenizer_config.json"}


def test_short_names(hub, kvcal, llama, tmp_path):
    env = hub.environment(tmp_path / "home")
    listed = re.findall(r"^\| `([a-z][^`]*)` \| `([^`:]+/[^`:]+)` \|", (ROOT / "docs/downloads.md").read_text(), re.M)
    assert len(listed) == 17
    for short, repository in listed:
        commit = hub.publish(repository, llama, "v1")
        folder = kvcal.output("fetch", "--model", f"{short}@v1", env=env).strip()
        assert folder.endswith(f"models--{repository.replace('/', '--')}/snapshots/{commit}")
    commit = hub.publish("allenai/OLMoE-1B-7B-0924", llama)
    result = kvcal.job("evaluate", "--model", "olmoe-7b", *SMALL_JOB, "--arms", "ref", env=env)
    assert f'model: "allenai/OLMoE-1B-7B-0924@{commit}"' in (result.folder / "job.yaml").read_text()
    shutil.copytree(llama, tmp_path / "olmoe-7b")
    assert kvcal.output("fetch", "--model", "olmoe-7b", env=env) == "olmoe-7b\n"


def test_huggingface_hub_reads_our_cache(hub, client):
    commit = hub.publish(NAME, SHARDED, "refs/pr/3")
    client.fetch(f"{NAME}@refs/pr/3")
    moved = client.cache.rename(client.folder / "moved")
    for file, content in SHARDED.items():
        assert Path(try_to_load_from_cache(NAME, file, moved, "refs/pr/3")).read_bytes() == content
    assert try_to_load_from_cache(NAME, SINGLE, moved, "refs/pr/3") is _CACHED_NO_EXIST
    scan = scan_cache_dir(moved)
    (repo,) = scan.repos
    assert not scan.warnings
    assert (repo.repo_id, repo.nb_files, repo.refs["refs/pr/3"].commit_hash) == (NAME, len(SHARDED), commit)


def test_we_read_huggingface_hubs_cache_and_write_the_same(hub, client):
    def layout():
        paths = [path for path in client.repo.rglob("*") if path.is_file()]
        return {path: path.readlink() if path.is_symlink() else path.read_bytes() for path in paths}

    hub.publish(NAME, SHARDED)
    script = f"import huggingface_hub as h\nfor file in {list(SHARDED)}: h.hf_hub_download('{NAME}', file)"
    subprocess.run([sys.executable, "-c", script], env=client.env | {"HF_HUB_DISABLE_TELEMETRY": "1"}, check=True)
    theirs = layout()
    hub.requests.clear()
    assert client.fetch() == SHARDED
    assert len(hub.requests) == 1
    shutil.rmtree(client.cache)
    hub.mirror = True  # whose bare 404 must leave no mark
    client.fetch()
    assert layout() == theirs


def test_a_new_commit_reuses_blobs_and_takes_over_only_when_whole(hub, client):
    client.fetch()
    old, files = client.commit, MODEL | {SINGLE: b"retrained"}
    new = hub.publish(NAME, files)
    hub.faults.append(Fault(SINGLE, status=403))
    assert "HTTP 403" in client.refusal(1)
    assert (client.repo / "refs/main").read_text() == old
    hub.requests.clear()
    assert client.fetch() == files
    assert hub.downloads() == [SINGLE]
    assert (client.repo / "refs/main").read_text() == new
    assert client.fetch(f"{NAME}@{old}") == MODEL


def test_a_deleted_blob_comes_back(client):
    client.fetch()
    (client.snapshot / SINGLE).resolve().unlink()
    assert client.fetch() == MODEL


def test_follows_a_renamed_repository(hub, client):
    hub.renamed["acme/old"] = NAME
    assert client.fetch("acme/old") == MODEL


def test_a_folder_wins_over_a_hub_name(hub, client):
    (client.folder / NAME).mkdir(parents=True)
    client.fetch()
    assert (client.snapshot, client.commit, hub.requests) == (Path(NAME), "", [])


@pytest.mark.parametrize(
    ("variables", "cache"),
    [
        ({}, ".cache/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x"}, "x/huggingface/hub"),
        ({"XDG_CACHE_HOME": "~/x", "HF_HOME": "$HOME/h"}, "h/hub"),
        ({"HF_HOME": "~/h", "HF_HUB_CACHE": "${HOME}/c"}, "c"),
    ],
)
def test_finds_the_cache(client, variables, cache):
    client.env |= {"HOME": str(client.folder), "HF_HOME": "", "XDG_CACHE_HOME": ""} | variables
    client.fetch(parts=CONFIG)
    assert client.snapshot.parents[2] == client.folder / cache


@pytest.mark.parametrize("stored", [False, True])
def test_the_token_goes_to_the_hub_alone(hub, client, stored):
    hub.gated[NAME] = TOKEN
    client.cache.mkdir(parents=True)
    (client.cache.parent / "token").write_text(f"{TOKEN}\n" if stored else "hf_overridden")
    client.env["HF_TOKEN"] = "" if stored else TOKEN
    assert client.fetch() == MODEL
    assert {(sent.at_cdn, sent.authorization) for sent in hub.requests} == {(False, f"Bearer {TOKEN}"), (True, None)}


def test_a_bad_token_is_refused_but_not_shown(hub, client):
    client.env["HF_TOKEN"] = f"{TOKEN}\nX-Other: 1"
    assert "HF_TOKEN" in client.refusal(2)
    assert not hub.requests
    client.env["HF_TOKEN"] = TOKEN
    hub.faults.append(
        Fault("config.json", "HEAD", status=401, headers={"X-Error-Message": f"Invalid credentials {TOKEN}"})
    )
    assert "refuses the token" in client.refusal(2)


def test_offline_uses_the_cache_or_says_how_to_fill_it(hub, client):
    for parts, missing in [(CONFIG, "config.json"), (ALL, "tokenizer.json")]:
        client.env["HF_HUB_OFFLINE"] = "Yes"
        line = client.refusal(2)
        assert line.startswith(missing) and "HF_HUB_OFFLINE" in line and "kvcal-mpi fetch" in line
        client.env["HF_HUB_OFFLINE"] = "0"
        client.fetch(parts=parts)
    client.env["HF_HUB_OFFLINE"] = "1"
    hub.requests.clear()
    assert client.fetch() == MODEL
    assert not hub.requests


@pytest.mark.parametrize("trouble", [{"status": 503}, {"status": 429}, {"stall": True}])
def test_a_hub_in_trouble_costs_a_cached_model_one_request(hub, client, trouble):
    client.fetch()
    hub.requests.clear()
    hub.faults.append(Fault("config.json", "HEAD", times=9, **trouble))
    client.env["HF_HUB_ETAG_TIMEOUT"] = "0.5"
    assert client.fetch() == MODEL
    assert "using the cached copy" in client.said
    assert len(hub.requests) == 1


def test_an_unreachable_hub(hub, client):
    client.fetch()
    hub.close()
    assert client.fetch() == MODEL
    assert "using the cached copy" in client.said
    assert "cannot reach 127.0.0.1" in client.refusal(1, "acme/other")


def test_resumes_after_a_drop_and_after_a_stall(hub, client):
    hub.faults += [Fault(SINGLE, cut_after=1000), Fault(SINGLE, cut_after=500, stall=True)]
    client.env["HF_HUB_DOWNLOAD_TIMEOUT"] = "0.5"
    assert client.fetch() == MODEL
    assert ranges(hub) == [None, "bytes=1000-", "bytes=1500-"]


def test_gives_up_after_five_drops_and_the_next_run_resumes(hub, client):
    hub.faults.append(Fault(SINGLE, times=5, cut_after=100, headers=AT_ONCE))
    line = client.refusal(1)
    assert "dropped" in line and "run again" in line
    assert client.fetch() == MODEL
    assert ranges(hub)[5:] == ["bytes=500-"]


def test_keeps_trying_while_it_makes_headway(hub, client):
    files = MODEL | {SINGLE: TENSORS * 40}
    hub.publish(NAME, files)
    hub.faults.append(Fault(SINGLE, times=7, cut_after=1 << 20, headers=AT_ONCE))
    assert client.fetch() == files
    assert len(ranges(hub)) == 8


@pytest.mark.parametrize(
    ("left", "asked"),
    [(TENSORS, []), (b"wrong", ["bytes=5-", None]), (TENSORS + b"more", [None])],
    ids=["whole", "wrong", "long"],
)
def test_checks_what_an_earlier_run_left(hub, client, left, asked):
    client.leave_partial(left)
    assert client.fetch() == MODEL
    assert ranges(hub) == asked
    assert not client.partial.exists()


def test_a_server_may_ignore_the_range(hub, client):
    client.leave_partial(TENSORS[:99])
    hub.faults.append(Fault(SINGLE, status=200, body=TENSORS))
    assert client.fetch() == MODEL
    assert ranges(hub) == ["bytes=99-"]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (Fault(SINGLE, body=TENSORS[::-1]), "wrong hash"),
        (Fault("config.json", body=MODEL["config.json"].upper()), "wrong hash"),
        (Fault("config.json", body=MODEL["config.json"] + b" "), "wrong size"),
        (Fault(SINGLE, status=206, headers={"Content-Range": "bytes 7-199999/200000"}), "wrong size or range"),
        (Fault("config.json", "HEAD", headers={"X-Repo-Commit": "../../../out"}), "no valid commit"),
        (Fault(SINGLE, "HEAD", headers={"X-Repo-Commit": "f" * 40}), "no valid commit"),
        (Fault(SINGLE, "HEAD", headers={"X-Linked-Etag": '"../../../out"'}), "no valid hash"),
        (Fault(SINGLE, "HEAD", headers={"X-Linked-Size": "-1"}), "no valid size"),
        (Fault(SINGLE, "HEAD", headers={"X-Linked-Size": str(1 << 60)}), "free some disk space"),
        (Fault(SINGLE, status=302, headers={"Location": "file:///nonexistent"}), "away from the web"),
        (Fault(SINGLE, times=11, status=302, headers={"Location": SINGLE}), "in a loop"),
        (Fault(SINGLE, status=429, headers={"RateLimit": '"resolvers";r=0;t=240'}), "try again in 240 s"),
        (Fault(SINGLE, times=5, status=429, headers=AT_ONCE), "rate limit"),
        (Fault(SINGLE, times=5, status=502, headers=AT_ONCE), "HTTP 502"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_reply_is_named_and_leaves_nothing_behind(hub, client, fault, cause):
    hub.faults.append(fault)
    assert cause in client.refusal(1)
    assert not list(client.folder.rglob("out*")) + list(client.folder.rglob("*.incomplete"))
    assert client.fetch() == MODEL


def test_waits_out_a_short_rate_limit(hub, client):
    hub.faults.append(Fault("config.json", "HEAD", status=429, headers={"Retry-After": "1"}))
    started = time.monotonic()
    assert client.fetch() == MODEL
    assert time.monotonic() - started >= 1


def test_a_disk_that_fills_up(hub, client):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    assert "free some disk space" in client.refusal(1, preexec_fn=limit_files)
    assert client.fetch() == MODEL
    assert ranges(hub)[-1] == "bytes=5000-"


def test_processes_share_one_download(hub, client):
    lock_path = client.cache / f".locks/{client.repo.name}/{blob_hash('config.json', MODEL['config.json'])}.lock"
    lock_path.parent.mkdir(parents=True)
    with lock_path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        processes = [client.start("model", NAME, ALL) for _ in range(4)]
        assert all("waiting for another process" in process.stderr.readline() for process in processes)
        assert not hub.downloads()
        lock_path.unlink()
    (output,) = {client.finish(process) for process in processes}
    assert files_in(Path(output.splitlines()[0])) == MODEL
    assert hub.downloads() == list(MODEL)


@pytest.mark.parametrize(
    "name", ["./models/x", "../x", "/a/b", "a/b/c", "tiny", "", "a--b/c", "a/b@", "a/b@../../x", "a/b\n", "é/b"]
)
def test_neither_a_folder_nor_a_hub_name(hub, client, name):
    assert "neither a folder nor a hub name" in client.refusal(2, name)
    assert not hub.requests


def test_a_file_is_not_a_model(client):
    (client.folder / "model.safetensors").touch()
    assert "is a file" in client.refusal(2, "model.safetensors")


def test_an_endpoint_needs_its_scheme(hub, client):
    client.env["HF_ENDPOINT"] = hub.url.removeprefix("http://")
    assert "HF_ENDPOINT" in client.refusal(2)
    client.env["HF_ENDPOINT"] = hub.url + "/"
    assert client.fetch() == MODEL


@pytest.mark.parametrize(
    ("name", "mirror", "cause"),
    [
        ("acme/tinny", False, "no such repository"),
        ("acme/tinny", True, "no such repository"),
        (f"{NAME}@mian", False, "no revision mian"),
        (f"{NAME}@{'f' * 40}", False, "no revision fff"),
        (f"{NAME}@mian", True, "check the spelling"),
        ("acme/gated", False, "accept its terms"),
    ],
)
def test_a_wrong_name_leaves_no_cache_entry(hub, client, name, mirror, cause):
    hub.publish("acme/gated", MODEL)
    hub.gated["acme/gated"], hub.mirror = TOKEN, mirror
    assert cause in client.refusal(2, name)
    assert not client.cache.exists()


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tiny.gguf": b""}, "has no config.json"),
        ({"config.json": b"{}"}, "has no tokenizer.json"),
        ({"config.json": b"{}", "tokenizer.model": b"x"}, "has no tokenizer_config.json"),
        (SMALL | {"flax_model.msgpack": b""}, "or pytorch_model.bin"),
        (SMALL | {INDEX: index_of("gone.safetensors")}, "has no gone.safetensors"),
        (SMALL | {INDEX: b"{"}, "not valid JSON"),
        (SMALL | {INDEX: index_of()}, "no weight_map"),
        *[(SMALL | {INDEX: index_of(shard)}, "inside the repository") for shard in ["../x", "a/../../x", "/x", "", 3]],
    ],
)
def test_an_unusable_repository(hub, client, files, cause):
    hub.publish(NAME, files)
    assert cause in client.refusal(2)


def test_wikitext(hub, client):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as members:
        members.writestr("wikitext-2-raw/wiki.test.raw", " = Test = \n" * 1000)
        members.writestr("wikitext-2-raw/wiki.valid.raw", "intact", zipfile.ZIP_STORED)
    file = "wikitext-2-raw-v1.zip"
    hub.publish("datasets/ggml-org/ci", {file: archive.getvalue().replace(b"intact", b"broken")})
    assert client.finish(client.start("wikitext", "test")) == " = Test = \n" * 1000
    assert try_to_load_from_cache("ggml-org/ci", file, client.cache, repo_type="dataset")
    for split, exit_code, cause in [("valid", 1, "cannot read"), ("train", 1, "cannot read"), ("dev", 2, "no split")]:
        client.finish(client.start("wikitext", split), exit_code)
        assert cause in client.said
    assert hub.downloads() == [file]
