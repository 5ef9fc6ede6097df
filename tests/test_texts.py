"""Texts as people bring them: JSON Lines, rendered chat, several files, and copies of what is fitted on."""

import html
import json
import signal

import numpy as np
import pytest
import tiny_models
from program import SMALL, SMALL_MSE, SMALL_PLAN, SMALL_WINDOW, Result, assert_same_folder

TEXT = tiny_models.SAMPLE.read_text()
FIGURES = ["mean_kl", "kl_low", "kl_high", "median_kl", "p99_kl", "top1", "ppl"]
C_LOCALE = {"LANG": "C", "LC_ALL": "C"}


def ids_of(text):
    return tiny_models.tokenizer().encode(text).ids


def tokenize(kvcal, model, name, content):
    (kvcal.folder / name).write_bytes(content)
    return [int(word) for word in kvcal.output("tokenize", "--model", model, "--text", name).split()]


def write(folder, **texts):
    for name, text in texts.items():
        (folder / name).write_text(text)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_give_their_text_fields(kvcal, llama, encoding):
    records = [{"id": 10**30, "text": "Café 🙂\r\ntwo"}, {"text": ""}, {"text": "a\u2028b\n", "meta": {"text": 1}}]
    lines = [json.dumps(record, ensure_ascii=bool(i % 2)) for i, record in enumerate(records * 2)]
    content = "\r\n\r\n".join(lines).encode(encoding)
    assert tokenize(kvcal, llama, "a.JSONL", content) == ids_of("Café 🙂\ntwo\na\u2028b\n" * 2)


def test_a_lone_carriage_return_ends_a_line(kvcal, llama):
    assert tokenize(kvcal, llama, "a", b"one\rtwo\r\r\nthree") == ids_of("one\ntwo\n\nthree")


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b"', "a.jsonl, line 3: not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}', 'line 2: this is no object with a string under "text"'),
        ("a.jsonl", b'{"text": null}', "line 1: this is no object with a string"),
        ("a.jsonl", b'{"text": "a", "text": "b"}', "duplicate object key"),
        ("a.jsonl", b'{"text": "a\\u0000"}', "it holds a NUL"),
        ("a.jsonl", b'{"messages": []}', "line 1: chat must come rendered"),
        ("a.json", b'[\n  {"text": "a"}\n]', "write one object a line"),
        ("a.txt", "añ€".encode()[:-1], "UTF-8 text at byte 3"),
        ("a.txt", "€🙂\0".encode("utf-16"), "UTF-16 text at byte 8"),
        ("a.txt", "€€".encode("utf-16") + b"\x00\xdca\0", "UTF-16 text at byte 6"),
        ("a.txt", "€€".encode("utf-16")[:-1], "UTF-16 text at byte 4"),
        ("a.txt.gz", b"\x1f\x8b\x08", "at byte 1; save it as UTF-8, and not compressed"),
    ],
)
def test_a_bad_text_is_refused_with_the_place(kvcal, llama, name, content, expected):
    (kvcal.folder / name).write_bytes(content)
    assert expected in kvcal.refusal("tokenize", "--model", llama, "--text", name)


def test_rendered_chat_keeps_its_special_tokens_and_one_bos(kvcal, llama):
    chat = "<s>user\nHello<s>assistant\n"
    ids = tokenize(kvcal, llama, "chat", chat.encode())
    assert ids == tiny_models.tokenizer().encode(chat, add_special_tokens=False).ids
    assert ids.count(tiny_models.BOS) == 2
    generate = ["generate", "--model", llama, "--max-tokens", 1, "--prompt", chat]
    assert f"Prompt: {len(ids)} tokens" in kvcal.run(*generate).stderr


def test_ids_may_be_a_printed_list(kvcal, llama):
    ids = ids_of(TEXT)[: 3 * SMALL_WINDOW]
    write(kvcal.folder, **{"ids.json": str([ids])})
    result = kvcal.job("evaluate", "--model", llama, *SMALL, "--arms", "ref", "--tokens", "ids.json")
    assert result.datasets["scores/tokens"][:, 1:].tolist() == np.reshape(ids, (3, -1))[:, 1:].tolist()


def test_each_of_several_texts_has_the_figures_that_it_has_alone(kvcal, llama):
    folder = kvcal.folder / "mes données, 2"
    folder.mkdir()
    names = ["<b>é, 1.txt", "b.jsonl"]
    write(folder, **{names[0]: TEXT[:3000], names[1]: json.dumps({"text": TEXT[30000:33000]})})
    paths = [f"{folder.name}/{name}" for name in names]
    job = ["evaluate", "--model", llama, *SMALL, "--arms", "mm3", "--precision", "f32"]
    both = kvcal.job(*job, "--text", *paths, env=C_LOCALE)
    data, page = both.datasets, (both.folder / "report.html").read_text()
    assert [name.decode() for name in data["texts/names"]] == names
    assert data["scores/texts"].tolist() == [0, 0, 0, 1, 1, 1]
    for i, (name, path) in enumerate(zip(names, paths, strict=True)):
        alone, own = kvcal.job(*job, "--text", path), both.arms["mm3"]["texts"][i]
        expected = [alone.arms["mm3"][key] for key in FIGURES]
        assert (own["text"], own["spans"], [own[key] for key in FIGURES]) == (name, 3, expected)
        assert [data[f"texts/{key}"][1, i] for key in FIGURES] == pytest.approx(expected)
        rows = [(row["span"], row["mean_kl"]) for row in both.rows if row["text"] == name]
        assert rows == [(row["span"], row["mean_kl"]) for row in alone.rows]
        shown = both.stdout.split(f"{name} by itself")[1].split("\nmm3")[1].split()[0]
        assert float(shown) == pytest.approx(own["mean_kl"], rel=0.01)
        assert f"{name} by itself" in html.unescape(page) and "<b>é" not in page
    assert both.arms["mm3"]["mean_kl"] == pytest.approx(data["texts/mean_kl"][1].mean())

    assert_same_folder(kvcal.job(both.folder / "job.yaml", ranks=2), both)
    flags = [*job, "--text", paths[0], "--text", paths[1], "--save-every", 0]
    assert kvcal.run(*flags, "--out", "stopped", env=kvcal.fault(12, signal.SIGTERM)).returncode == 75
    assert_same_folder(kvcal.job(*flags, out=kvcal.folder / "stopped"), both)


def test_calibrate_fits_on_all_texts_in_turn_and_reports_each_at_both_lengths(kvcal, llama):
    write(kvcal.folder, a=TEXT[:6000], b=TEXT[30000:36000])
    job = ["--model", llama, *SMALL_PLAN, "--formats", "mm4", "--bits", 7, "--length", 100, "--save-samples"]
    result = kvcal.job(*job, "--text", "a,b")
    a, b = ids_of(TEXT[:6000]), ids_of(TEXT[30000:36000])
    assert result.datasets["samples/tokens"][:3, 1:].tolist() == [a[301:389], b[301:389], a[390:478]]
    assert result.datasets["long/scores/tokens"][3, 1:].tolist() == b[1:100]
    assert result.datasets["long/texts/mean_kl"].shape == (4, 2)
    assert "b by itself, in 3 spans of 89" in result.stdout and "b by itself, in 3 spans of 100" in result.stdout


def test_weights_reports_each_text_and_reads_prompts_from_json_lines(kvcal, llama):
    write(kvcal.folder, a=TEXT[:3000], **{"p.jsonl": json.dumps({"text": "One\ntwo"})})
    job = ["weights", "--model", llama, *SMALL, "--formats", "Q4_0", "--skip-gguf", "--max-tokens", 1]
    write(kvcal.folder, b=TEXT[9000:12000])
    result = kvcal.job(*job, "--text", "a", "b", "--prompts", "p.jsonl")
    assert [text["text"] for text in result.arms["Q4_0"]["texts"]] == ["a", "b"]
    assert "b by itself" in result.stdout
    assert [entry["prompt"] for entry in result.json("summary")["generations"]] == ["One\ntwo"]


def test_a_jobs_lists_start_from_its_folder(kvcal, swept):
    model, sweep = swept
    folder = kvcal.folder / "études, 1"
    folder.mkdir()
    (folder / "my plan").symlink_to(sweep.folder)
    job = (
        "command: evaluate\ntext:\n  - a, b\n  - ~/c\narms: [mm3, 'plan:my plan+recent0']\nout: résultat\nforce: yes\n"
    )
    write(folder, **{"a, b": TEXT[:3000], "job.yaml": job})
    write(kvcal.folder, c=TEXT[9000:12000])
    kvcal.output(f"~/{folder.name}/job.yaml", "--model", model, *SMALL, env=C_LOCALE | {"HOME": str(kvcal.folder)})
    plan = Result(folder / "résultat").arms[f"plan:{folder}/my plan+recent0"]
    assert [text["text"] for text in plan["texts"]] == ["études, 1/a, b", "c"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["evaluate", *SMALL, "--text", "a", "copy"], "windows of copy mostly repeat those of an earlier --text"),
        (["evaluate", *SMALL, "--text", "a", "--fit-text", "other", "copy"], "is also in the scored windows"),
        ([*SMALL_MSE, "--text", "a", "--fit-text", "other", "copy"], "--fit-text copy is also in the scored"),
        ([*SMALL_MSE, "--text", "other", "a", "--fit-text", "rest"], "--fit-text rest is also in the scored"),
        ([*SMALL_MSE, "--text", "loop"], "what follows the scored windows repeats them"),
        ([*SMALL_MSE, "--text", "a", "short"], "too little text in short"),
        (["extract", "--text", "a", "other"], "extract reads one --text, not 2"),
    ],
)
def test_texts_that_cannot_go_together(kvcal, llama, flags, expected):
    # Half of the first window of `rest` is scored, which is a third of its runs.
    rest = tiny_models.tokenizer().decode(ids_of(TEXT)[3 * SMALL_WINDOW - 50 : 1500])
    write(kvcal.folder, a=TEXT[:6000], other=TEXT[30000:36000], rest=rest, loop=TEXT[:300] * 20, short="Short.")
    (kvcal.folder / "copy").write_bytes(("A title\n" + TEXT[:6000]).replace("\n", "\r\n").encode("utf-16"))
    assert expected in kvcal.refusal(*flags, "--model", llama)


def test_a_passage_that_a_text_repeats_is_not_fitted_on(kvcal, llama):
    ids = ids_of(TEXT)
    scored, rest = ids[: 3 * SMALL_WINDOW], ids[1000:1400]
    write(kvcal.folder, ids=str(scored * 2 + rest))
    job = ["--model", llama, *SMALL_PLAN, "--formats", "mm4", "--bits", 7, "--save-samples", "--tokens", "ids"]
    assert kvcal.job(*job).datasets["samples/tokens"][0, 1:].tolist() == rest[1:SMALL_WINDOW]


def test_a_shared_system_prompt_is_no_overlap(kvcal, llama):
    for name, start in (("test.jsonl", 5000), ("train.jsonl", 30000)):
        chats = [TEXT[:250] + TEXT[first : first + 400] for first in range(start, start + 8000, 400)]
        write(kvcal.folder, **{name: "\n".join(json.dumps({"text": chat}) for chat in chats)})
    job = ["--model", llama, "--sensitivity", "mse", "--context", 400, "--scored", 8, "--spans", 2, "--fit-spans", 2]
    assert kvcal.job(*job, "--text", "test.jsonl", "--fit-text", "train.jsonl").json("summary")["fit_samples"] == 2


def test_a_plan_is_not_scored_on_what_it_was_fitted_on(kvcal, llama):
    sweep = kvcal.job("--model", llama, *SMALL_PLAN, "--formats", "fit4", "--bits", 7)
    job = ["evaluate", "--model", llama, *SMALL[:4], "--arms"]
    for folder in (sweep.folder, kvcal.job("allocate", sweep.folder, "--bits", 8).folder):
        line = kvcal.refusal(*job, f"plan:{folder}+recent0", "--span-ends", 400)
        assert "was fitted on text that is also in the scored windows" in line
    assert kvcal.job(*job, f"plan:{sweep.folder}", "--span-ends", "267,700").arms["ref"]["spans"] == 2
