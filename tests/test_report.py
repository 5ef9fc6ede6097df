"""report.html and `show` against the results that they picture, and the page in a browser."""

import base64
import html
import json
import os
import pty
import random
import re
import shutil
import struct
import subprocess
import threading
import zlib
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import tiny_models
from program import SMALL, SMALL_MSE, SMALL_PLAN, Program
from tokenizers import Tokenizer, decoders, models

MARKUP = '<img src=leak onerror="alert(1)"><b>&amp;'
PLAIN_SHADES = ".:-=+*#%@"


def page_of(result):
    return (result.folder / "report.html").read_text()


def heat_maps(page):
    """Each as [row, layer] of (shade, value)."""
    return [
        np.array([re.findall(r'class=s(\d) title="[^:]*: ([^"]*)"', row) for row in rows.splitlines()[1:]], float)
        for rows in re.findall(r'<table class="heat.*?</table>', page, re.S)
    ]


def worst_tokens(page):
    """The first arm's rows: KL, span, position, and the text before, in and after the mark."""
    cells = r"<tr><td>([^<]*)<td>(\d+)<td>(\d+)<td class=prose>([^<]*)<mark>([^<]*)</mark>([^<\n]*)"
    return [
        (float(kl), int(span), int(position), *(html.unescape(text).replace("↵", "\n") for text in texts))
        for kl, span, position, *texts in re.findall(cells, page)[:5]
    ]


@pytest.fixture(scope="module")
def calibrated(build, llama, tmp_path_factory):
    """With markup in the model's name, the text and the folder's name."""
    folder = tmp_path_factory.mktemp("report")
    shutil.copytree(llama, folder / f"model{MARKUP}")
    (folder / "text").write_text("".join(f"<b>{number}<img src=leak>" for number in range(400)))
    return Program(build, folder).job("--model", f"model{MARKUP}", "--text", "text", *SMALL_PLAN, out=folder / MARKUP)


def test_the_answer_comes_first_on_the_page_and_last_in_the_terminal(kvcal, calibrated):
    plan, page, shown = calibrated.arms["plan"], page_of(calibrated), kvcal.output("show", calibrated.folder)
    answer = re.findall(r"<p class=answer>(.*)</p>", page)
    assert answer == shown.splitlines()[-2:]
    assert f"{plan['bits']:.2f} bits" in answer[0] and f"measured KL at 89 tokens is {plan['mean_kl']:.3g}" in answer[1]
    parts = [
        "<p class=answer>",
        "Serving engines",
        "Sensitivity",
        "The plan: bits",
        "against size",
        "Predicted against",
    ]
    places = [page.index(part) for part in [*parts, "by position", "The worst tokens"]]
    assert places == sorted(places)


def test_heat_maps_show_the_sweep_and_the_plan(calibrated):
    datasets = calibrated.datasets
    sensitivity, bits = heat_maps(page_of(calibrated))
    kl = datasets["sweep/kl_all_reads"][..., list(datasets["sweep/formats"]).index(b"q4_g32_rot")]
    shares = (100 * kl / kl.sum()).T.reshape(-1, len(kl))
    np.testing.assert_allclose(sensitivity[..., 1], shares, rtol=5e-3)
    assert np.array_equal(bits[..., 1], datasets["plan/bits"].T.reshape(shares.shape))
    low = max(shares.min(), min(shares.max() / 256, np.exp(np.log(shares).mean()) / 4))
    shades = np.rint(8 * np.log(shares / low) / np.log(shares.max() / low)).clip(0).astype(int)
    assert np.array_equal(sensitivity[..., 0], shades)
    rows = re.findall(r"^(?:keys|values) \d +(\S+)$", calibrated.stdout, re.M)
    assert rows == ["".join(2 * PLAIN_SHADES[shade] for shade in row) for row in shades]


def test_the_frontier_is_what_allocate_finds(kvcal, calibrated):
    frontier = calibrated.json("summary")["frontier"]
    assert len(frontier) > 8 and np.all(np.diff([plan["bits"] for plan in frontier]) > 0)
    for plan in frontier[0], frontier[len(frontier) // 2], frontier[-1]:
        solved = kvcal.job("allocate", calibrated.folder, "--bits", plan["bits"] + 1e-9)
        assert solved.arms["plan"]["predicted_kl"] == pytest.approx(plan["predicted_kl"], rel=1e-9)
    assert f"predicted KL at 89 tokens is {plan['predicted_kl']:.3g}" in page_of(solved)


def test_marks_and_intervals_lie_where_the_axis_says(kvcal, llama):
    result = kvcal.job("evaluate", "--model", llama, "--arms", "mm2,mm4,mm6", *SMALL)
    plot = re.search(r"<svg class=plot.*?</svg>", page_of(result), re.S)[0]
    ticks = np.array(re.findall(r"<text class=middle x=(\d+) y=\d+>([\d.e-]+)<", plot), float)
    axis = np.polyfit(ticks[:, 0], np.log(ticks[:, 1]), 1)
    marks = np.array(re.findall(r'd="M([\d.]+) [\d.]+v-7v14v-7H([\d.]+).*?translate\(([\d.]+)', plot), float)
    expected = [[result.arms[arm][key] for key in ("kl_low", "kl_high", "mean_kl")] for arm in ("mm2", "mm4", "mm6")]
    np.testing.assert_allclose(np.exp(np.polyval(axis, marks)), expected, rtol=0.01)


def byte_fallback(path):
    """As SentencePiece spells what it has no piece for."""
    tokenizer = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.save(str(path))
    return tokenizer


@pytest.mark.parametrize("kind", ["byte-level", "byte-fallback"])
def test_the_worst_tokens_are_marked_in_whole_letters(kvcal, llama, tmp_path, kind):
    rng = random.Random(0)
    text = "".join(chr(rng.randrange(*rng.choice([(0x1200, 0x1240), (0x1F400, 0x1F440)]))) for _ in range(400))
    (tmp_path / "text").write_text(text)
    given = [] if kind == "byte-level" else ["--tokenizer", "bytes.json"]
    tokenizer = byte_fallback(tmp_path / "bytes.json") if given else tiny_models.tokenizer()
    result = kvcal.job("evaluate", "--model", llama, "--text", "text", "--arms", "mm3", *SMALL, *given)
    kl, rows = result.datasets["scores/kl"][1], worst_tokens(page_of(result))
    assert [row[0] for row in rows] == pytest.approx(np.sort(kl, axis=None)[:-6:-1], rel=5e-3)
    offsets = tokenizer.encode(text, add_special_tokens=False).offsets
    skipped = 0 if given else 1  # BOS
    for shown, span, position, before, marked, after in rows:
        assert shown == pytest.approx(kl[span, position - 48], rel=5e-3)
        start, end = offsets[span * 89 + position + 1 - skipped]
        assert marked
        if position < 85:  # or the span's end can cut the letter
            assert marked == text[start:end] and text[end:].startswith(after)
            assert len(before) > 3 and text[:start].endswith(before)


def test_without_a_tokenizer_the_worst_tokens_are_ids(kvcal, own_llama, tmp_path):
    (own_llama / "tokenizer.json").unlink()
    (tmp_path / "ids").write_text(" ".join(map(str, range(300))))
    rows = worst_tokens(
        page_of(kvcal.job("evaluate", "--model", own_llama, "--tokens", "ids", "--arms", "mm3", *SMALL))
    )
    assert len(rows) == 5
    assert [int(row[4]) for row in rows] == [89 * span + position + 1 for _, span, position, *_ in rows]


def read_png(uri):
    file, chunks = base64.b64decode(uri)[8:], {}
    while file:
        end = 8 + int.from_bytes(file[:4], "big")
        assert zlib.crc32(file[4:end]) == int.from_bytes(file[end : end + 4], "big")
        chunks[file[4:8]], file = file[8:end], file[end + 4 :]
    width, height = struct.unpack(">II", chunks[b"IHDR"][:8])
    pairs = np.frombuffer(zlib.decompress(chunks[b"IDAT"]), np.uint8).reshape(height, -1)[:, 1:]
    return np.stack([pairs >> 4, pairs & 15], -1).reshape(height, -1)[:, :width]


def test_extract_shows_each_head_and_each_experts_load(kvcal, tmp_path):
    model = tiny_models.save(tmp_path / "model", **tiny_models.MIXTRAL)
    result = kvcal.job("extract", "--model", model, "--length", 150, "--layers", "1,2")
    page, datasets = page_of(result), result.datasets
    strips = np.array([read_png(uri) for uri in re.findall(r"png;base64,([^\"]*)", page)])
    shown = strips.reshape(2, 64, 4, -1)[..., :64].transpose(0, 2, 1, 3)
    highest = datasets["attention/thumbnails"].astype(float)
    assert np.array_equal(shown, np.where(highest > 0, np.rint(4 * np.log10(100 * highest.clip(0.01))), 9))
    load, entropy, *_ = heat_maps(page)
    np.testing.assert_allclose(load[..., 1].T, datasets["router/load"], rtol=5e-3)
    np.testing.assert_allclose(entropy[..., 1].T, datasets["attention/entropy"], rtol=5e-3)


@pytest.mark.parametrize("obstacle", ["report.html", "report.html.partial"])
def test_a_report_that_cannot_be_written_fails_nothing(kvcal, llama, tmp_path, obstacle):
    (tmp_path / "out" / obstacle / "mine").mkdir(parents=True)
    result = kvcal.job("evaluate", "--model", llama, "--arms", "mm4", *SMALL, "--force", out=tmp_path / "out")
    assert "The results are complete, but there is no report.html" in result.stderr
    assert result.arms["mm4"]["mean_kl"] > 0 and (tmp_path / "out" / obstacle / "mine").exists()


def on_a_terminal(kvcal, *arguments, **variables):
    ours, theirs = pty.openpty()
    with subprocess.Popen(**kvcal.invocation(arguments, env=variables) | {"stdout": theirs}):
        os.close(theirs)
        text = b""
        try:
            while part := os.read(ours, 1 << 16):
                text += part
        except OSError:  # how a terminal says that it has ended
            pass
    os.close(ours)
    return text.decode()


def test_only_a_terminal_gets_colours_and_no_name_controls_it(kvcal, llama, tmp_path):
    (tmp_path / "a\033[2Jb").symlink_to(llama)
    result = kvcal.job("--model", "a\033[2Jb", *SMALL_MSE)
    assert "\033" not in result.stdout and result.stdout.startswith("a\\x1b[2Jb on")
    coloured = on_a_terminal(kvcal, "show", result.folder, TERM="xterm", NO_COLOR="")
    assert set(re.findall(r"\033\[(\d+)", coloured)) == {"48", "0"}
    assert "\033" not in on_a_terminal(kvcal, "show", result.folder, TERM="xterm", NO_COLOR="1")
    assert "\033" not in kvcal.output("show", result.folder, ranks=1, env={"TERM": "xterm", "NO_COLOR": ""})


def damage(value, rng):
    if rng.random() < 0.04:
        return rng.choice([None, -1, 0, 2**40, 1e300, "", [], {}])
    if isinstance(value, dict):
        return {key: damage(member, rng) for key, member in value.items()}
    return [damage(item, rng) for item in value] if isinstance(value, list) else value


def test_show_survives_a_damaged_summary(kvcal, calibrated, tmp_path):
    for seed in range(25):
        summary = {
            key: damage(value, random.Random(f"{seed}{key}")) for key, value in calibrated.json("summary").items()
        }
        (tmp_path / "summary.json").write_text(json.dumps(summary | {"format_version": 1}))
        assert kvcal.output("show", tmp_path)


class Document(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.addresses += [value for name, value in attributes if name in ("src", "href", "xlink:href")]

    def handle_data(self, data):
        self.text += data


def browse(browser, page, profile):
    """The document that the browser makes of the page, and what it asks the page's server for."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(page.encode() if self.path == "/" else b"")

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = ["--headless", "--no-sandbox", "--disable-gpu", "--disable-dev-shm-usage", f"--user-data-dir={profile}"]
        alone = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        command = [browser, *flags, *alone, "--dump-dom", f"http://127.0.0.1:{server.server_port}/"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        server.shutdown()
    assert done.returncode == 0, done.stderr
    return done.stdout, asked


@pytest.mark.release_only
def test_in_a_browser_markup_stays_text_and_nothing_is_loaded(build, calibrated, tmp_path):
    browser = shutil.which("chromium") or shutil.which("chromium-browser")
    if not browser:
        pytest.skip("Chromium is not installed; `./bootstrap.sh test` installs it")
    kvcal, model = Program(build, calibrated.folder.parent), ["--model", f"model{MARKUP}"]
    (kvcal.folder / "prompts").write_text(f"prompt{MARKUP}\n")
    results = {
        "<img src=leak>": calibrated,
        f"plan:{MARKUP}": kvcal.job("evaluate", *model, "--arms", f"plan:{MARKUP}", *SMALL),
        f"prompt{MARKUP}": kvcal.job(
            "weights", *model, "--prompts", "prompts", "--max-tokens", 4, "--skip-gguf", *SMALL
        ),
        f"extract: model{MARKUP}": kvcal.job("extract", *model, "--length", 20),
        f"size: model{MARKUP}": kvcal.job("size", *model),
        f"allocate: model{MARKUP}": kvcal.job("allocate", MARKUP),
    }
    # Without their policy, which would hide a fault, and with one real image, to show that a request would be seen.
    pages = [re.subn(r"<meta http-equiv=Content-Security-Policy.*", "", page_of(each)) for each in results.values()]
    assert [policies for _, policies in pages] == [1] * len(results)
    source, asked = browse(browser, "<hr>".join(page for page, _ in pages) + "<hr><img src=real>", tmp_path)
    assert asked == ["/", "/real"]
    for text, part in zip(results, source.split("<hr>")[:-1], strict=True):
        document = Document(part)
        assert text in document.text and f"model{MARKUP} on cpu" in document.text
        assert not document.tags & {"b", "script", "iframe", "object"} and not re.search(r"url\(|@import", part)
        assert all(address.startswith("data:") for address in document.addresses)
