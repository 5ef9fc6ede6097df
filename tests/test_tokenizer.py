"""The tokenizer against the `tokenizers` library."""

import base64
import json
import random
import resource
import subprocess
import unicodedata
from array import array
from functools import cache

import pytest
from conftest import ROOT
from huggingface_hub import hf_hub_download
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre
from transformers import AutoTokenizer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5_WORDS

SAMPLE = (ROOT / "data/sample.txt").read_text(encoding="utf-8")
T5 = "google-t5/t5-small"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]
SPECIALS = ["<unk>", "<s>", "</s>"]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_WORDS = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_WORDS = ["[\r\n]", r"\s?[A-Za-zµÀ-ÖØ-ö𐐀-𐑏]+", r"\s?[!-/:-~！-／‘-‟　-。]+", r"\s+$", "[一-龥ࠀ-一가-힣]+"]
FRAGMENTS = [
    *" \t\n\r\v\f\0\x1c\x7f\x85\xa0\xad\u180e\u2003\u2028\u200b\u200d\u3000\ufeff\ufffd\U0010ffff▁Ġ_-.,!/'1²½٣Ⅷⓐ",
    *["  ", "    ", "\r\n", " \n ", "12345", "the", " the", "ing", "a", "aa", "I", "camelCase", "HTTPServer"],
    *["'s", "'S", "'ſ", "'LL", "'Re", "’t", "ß", "İ", "ǅ", "ﬁ", "\u212b", "é", "e\u0301", "\u0323\u0307", "\u0344"],
    *[
        "한",
        "\u1112\u1161",
        "\u11ab",
        "\u11a7",
        "日本語",
        "。",
        "मराठी",
        "ไทย",
        "שָׁלוֹם",
        "👩‍👩‍👧",
        "🇳🇴",
        "\U00031350",
        "\u1df9",
    ],
    *["<s>", "</s>", "<unk>", "<s", "<0x41>", "<|endoftext|>", "<|im_start|>", "<mask>"],
]
# Planes 4 to 13 are unassigned, and 15 and 16 are for private use.
CHARACTERS = [chr(code) for code in [*range(0xD800), *range(0xE000, 0x33500), *range(0xE0000, 0xE0200), 0x10FFFF]]


def mixtures(fragments=FRAGMENTS, count=600):
    generator = random.Random(1)
    return ["", *fragments, *("".join(generator.choices(fragments, k=generator.randint(2, 12))) for _ in range(count))]


def run(build, path, mode, requests=()):
    records = b"".join(array("I", [len(request)]).tobytes() + request for request in requests)
    return subprocess.run([build / "tool-tokenizer", path, mode], input=records, capture_output=True, timeout=60)


def ask(build, path, mode, requests):
    result = run(build, path, mode, requests)
    assert result.returncode == 0, result.stderr.decode()
    rest, replies = memoryview(result.stdout), []
    while rest:
        end = 4 + rest[:4].cast("I")[0]
        replies.append(bytes(rest[4:end]).decode() if mode == "decode" else rest[4:end].cast("i").tolist())
        rest = rest[end:]
    return replies


class Subject:
    """One tokenizer.json, opened by kvcal and by the library."""

    def __init__(self, build, path):
        self.build, self.path = build, path
        self.oracle = Tokenizer.from_file(str(path))
        self.oracle.no_truncation()
        self.oracle.no_padding()

    def ask(self, mode, requests):
        return ask(self.build, self.path, mode, requests)

    def check_encoding(self, texts, template=False):
        found = self.ask("template" if template else "encode", [text.encode() for text in texts])
        expected = self.oracle.encode_batch_fast(texts, add_special_tokens=template)
        wrong = [text for text, ids, truth in zip(texts, found, expected, strict=True) if ids != truth.ids]
        assert not wrong, ascii(min(wrong, key=len)[:200])
        return found

    def check_decoding(self, rows):
        found = self.ask("decode", [array("i", ids).tobytes() for ids in rows])
        assert found == self.oracle.decode_batch(rows, skip_special_tokens=False)

    def check(self, texts):
        self.check_decoding(self.check_encoding(texts, template=True))


@pytest.fixture
def write(tmp_path):
    def write_file(content):
        if isinstance(content, dict):
            content = json.dumps(content).encode()
        path = tmp_path / "tokenizer.json"
        path.write_bytes(content if isinstance(content, bytes) else content.to_str(pretty=True).encode())
        return path

    return write_file


@pytest.fixture
def subject(build, write):
    return lambda content: Subject(build, write(content))


def assemble(model, **stages):
    tokenizer = Tokenizer(model)
    for name, stage in stages.items():
        setattr(tokenizer, name, stage)
    return tokenizer


@cache
def train(byte_level):
    """A vocabulary and merges. Some tokens span words, so that a wrong split changes the ids."""
    splitter = pre.ByteLevel(False, use_regex=False) if byte_level else pre.Metaspace(split=False)
    alphabet = {"initial_alphabet": pre.ByteLevel.alphabet()} if byte_level else {"limit_alphabet": 200}
    specials = SPECIALS if byte_level else SPECIALS + BYTE_TOKENS
    tokenizer = assemble(models.BPE(), pre_tokenizer=splitter)
    trainer = trainers.BpeTrainer(vocab_size=3000, special_tokens=specials, show_progress=False, **alphabet)
    tokenizer.train_from_iterator(SAMPLE.splitlines(keepends=True) + mixtures(), trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], [tuple(pair) for pair in model["merges"]]


def template(single="<s> $A"):
    return processors.TemplateProcessing(single=single, special_tokens=[("<s>", 1), ("</s>", 2)])


def byte_level(words=LLAMA3_WORDS, ignore_merges=False, **stages):
    vocabulary, merges = train(True)
    # With merges missing, some tokens can only be had whole.
    model = models.BPE(vocabulary, merges[:-500], ignore_merges=ignore_merges)
    splitter = pre.Sequence([pre.Split(Regex(words), "isolated"), pre.ByteLevel(False, use_regex=False)])
    tokenizer = assemble(model, **{"pre_tokenizer": splitter, "decoder": decoders.ByteLevel(), **stages})
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def sentencepiece(**stages):
    model = models.BPE(*train(False), unk_token="<unk>", fuse_unk=True, byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer = assemble(model, **{"decoder": decoders.Sequence(steps), "post_processor": template(), **stages})
    tokenizer.add_special_tokens(SPECIALS)
    return tokenizer


def metaspace(scheme, split=False, **stages):
    return sentencepiece(pre_tokenizer=pre.Metaspace(prepend_scheme=scheme, split=split), **stages)


def published(name):
    return Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))


def revealing(**stages):
    """Its ids spell out the bytes of the normalized text, and a mark at the start of each word."""
    steps = [stages.pop("pre_tokenizer")] if "pre_tokenizer" in stages else []
    marker = pre.Metaspace("\U000f0000", split=False)
    model = models.BPE({token: index for index, token in enumerate(BYTE_TOKENS)}, [], byte_fallback=True)
    return assemble(model, pre_tokenizer=pre.Sequence([*steps, marker]), **stages)


STYLES = {
    "llama3": lambda: byte_level(
        ignore_merges=True, post_processor=processors.Sequence([processors.ByteLevel(), template()])
    ),
    "qwen": lambda: byte_level(
        LLAMA3_WORDS.replace("{1,3}", ""), normalizer=normalizers.NFC(), post_processor=processors.ByteLevel()
    ),
    "qwen3.5": lambda: byte_level(QWEN3_5_WORDS, normalizer=normalizers.NFC(), post_processor=processors.ByteLevel()),
    "gemma": lambda: sentencepiece(
        normalizer=normalizers.Replace(" ", "▁"), pre_tokenizer=pre.Split(" ", "merged_with_previous")
    ),
    "tekken": lambda: byte_level(TEKKEN_WORDS, ignore_merges=True, post_processor=template()),
    "dbrx": lambda: byte_level(
        pre_tokenizer=pre.Sequence(
            [pre.Split(Regex(LLAMA3_WORDS), "removed", True), pre.ByteLevel(False, use_regex=False)]
        )
    ),
    "deepseek": lambda: byte_level(
        normalizer=normalizers.Sequence([]),
        pre_tokenizer=pre.Sequence(
            [
                *(pre.Split(Regex(words), "isolated") for words in DEEPSEEK_WORDS),
                pre.Digits(True),
                pre.ByteLevel(False, use_regex=False),
            ]
        ),
    ),
    "prefix-space": lambda: byte_level(
        pre_tokenizer=pre.Sequence([pre.Digits(False), pre.ByteLevel(True)]),
        post_processor=processors.RobertaProcessing(("</s>", 2), ("<s>", 1)),
    ),
    "mistral-normalizer": lambda: sentencepiece(
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    ),
    "mistral-first": lambda: metaspace("first"),
    "mistral-always": lambda: metaspace("always"),
    "mistral-never": lambda: metaspace("never", decoder=decoders.Metaspace(prepend_scheme="never")),
    "metaspace-split": lambda: metaspace("first", True, decoder=decoders.Metaspace()),
    "strip": lambda: metaspace("first", normalizer=normalizers.Strip()),
    "collapse": lambda: metaspace("first", normalizer=normalizers.Replace(Regex(r"\s{2,}"), "-")),
    "smollm2": lambda: published("HuggingFaceTB/SmolLM2-135M-Instruct"),
    "t5": lambda: published(T5),
    "t5-resaved": lambda: AutoTokenizer.from_pretrained(T5).backend_tokenizer,
    "pythia": lambda: published("EleutherAI/pythia-160m"),
}


@pytest.mark.parametrize("style", STYLES)
def test_ids_and_text_match_the_library(subject, style):
    tokenizer = subject(STYLES[style]())
    tokenizer.check([SAMPLE, *mixtures()])
    generator = random.Random(2)
    limits = [300, tokenizer.oracle.get_vocab_size() + 50]  # mostly bytes; some ids that no token has
    tokenizer.check_decoding([generator.choices(range(limit), k=8) for limit in limits * 200])


@pytest.mark.parametrize("style", ["qwen", "mistral-normalizer", "mistral-first"])
@pytest.mark.parametrize("normalized", [False, True])
def test_added_tokens(subject, style, normalized):
    tokenizer = STYLES[style]()
    flags = {
        "<l>": {"lstrip": True},
        "<r>": {"rstrip": True},
        "<b>": {"lstrip": True, "rstrip": True},
        "ing": {"single_word": True},
        "e\u0301x": {},
        "<l>>": {},
        "\t\t": {},
    }
    tokenizer.add_tokens([AddedToken(text, normalized=normalized, **flag) for text, flag in flags.items()])
    subject(tokenizer).check(mixtures([*flags, *"   \t\n\x85\u180e\u3000>a_1²ⓐ\u200d\u0301", "éx", "<s>"], 2000))


@pytest.mark.parametrize("fuse_unk", [False, True])
@pytest.mark.parametrize("unk_token", [None, "<unk>"])
@pytest.mark.parametrize("byte_fallback", [False, True])
def test_characters_outside_the_vocabulary(subject, fuse_unk, unk_token, byte_fallback):
    tokens = ["<unk>", "a", "b", "ab", "<0xC3>", "<0xA9>", "<0xA9>a", "b<unk>"]
    merges = [("<0xA9>", "a"), ("a", "b"), ("b", "<unk>")]
    options = {"fuse_unk": fuse_unk, "byte_fallback": byte_fallback} | ({"unk_token": unk_token} if unk_token else {})
    model = models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options)
    subject(Tokenizer(model)).check(mixtures(list("abéèx")))


def test_t5s_own_file(build):
    """It names no model type, and its scores decide ties in their last bit."""
    runs = [character * count for character in "0123456789.-_aeloxA" for count in range(2, 24)]
    Subject(build, hf_hub_download(T5, "tokenizer.json")).check([SAMPLE, "<extra_id_7> a</s>", *runs, *mixtures()])


@pytest.mark.parametrize("byte_fallback", [False, True])
def test_unigram_ties_and_unknown_characters(subject, byte_fallback):
    scores = {"a": -1, "<unk>": 0, "b": -2.5, "ab": -3.5, "ba": -3.5, "aa": -2, "xé": -1e1, "<0xC3>": 0, "<0xA9>": 0}
    model = models.Unigram(list(scores.items()), 1, byte_fallback)
    subject(Tokenizer(model)).check(mixtures([*"aabéèx", "<unk>"]))


def test_precompiled_on_every_character(subject):
    normalizer = published(T5).normalizer
    short = [character for character in CHARACTERS if character <= "\uffff"]
    pairs = ["".join(f"{first}{character}|" for character in short) for first in ["ª", "e", "\x01"]]
    pairs += ["".join(f"{character}{last}|" for character in short) for last in ["\u0301", "ª"]]
    texts = [text[start : start + 600] for text in ["".join(CHARACTERS), *pairs] for start in range(0, len(text), 600)]
    subject(revealing(normalizer=normalizer)).check_encoding(texts + mixtures())


def test_a_damaged_character_map_never_crashes(build, write):
    content = small_file()
    table = base64.b64decode(json.loads(published(T5).to_str())["normalizer"]["precompiled_charsmap"])
    generator = random.Random(3)
    for _ in range(20):
        mutant = bytearray(table)
        for place in generator.choices(range(4, int.from_bytes(table[:4], "little")), k=20_000):
            mutant[place] = generator.randrange(256)
        content["normalizer"] = {"type": "Precompiled", "precompiled_charsmap": base64.b64encode(mutant).decode()}
        assert run(build, write(content), "encode", ["".join(CHARACTERS[:0x3400]).encode()]).returncode == 0


@pytest.mark.parametrize("behavior", ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"])
@pytest.mark.parametrize("invert", [False, True])
def test_split_behaviors(subject, behavior, invert):
    for pattern in [".", Regex("-*"), Regex("(?=a)|-")]:
        splitter = pre.Split(pattern, behavior, invert)
        subject(revealing(pre_tokenizer=splitter)).check_encoding(mixtures(list("a.-é"), 100))


@pytest.mark.parametrize(
    "expression",
    [
        r"^.|.$",
        r"\A +| +\z",
        r" ?[^(\s|[.,!?…。])]+",
        r"\u00e9|\x61|\x{65E5}",
        r"(?i)'s|ll",
        r"\p{Han}+",
        r"\W\D",
        "a*",
    ],
)
def test_regular_expression_syntax(subject, expression):
    subject(revealing(normalizer=normalizers.Replace(Regex(expression), "#"))).check_encoding(mixtures())


@pytest.mark.parametrize(
    "members", [*(rf"\p{{{name}}}" for name in ["L", "Lu", "Ll", "M", "N", "P", "S"]), r"\s", r"\w", "(?i:[a-z])"]
)
def test_classes_of_every_character(subject, members):
    text = "".join(CHARACTERS)
    keeper = revealing(normalizer=normalizers.Replace(Regex(f"(?!{members})[^a]"), ""))
    subject(keeper).check_encoding([text[start : start + 512] for start in range(0, len(text), 512)])


@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normalization_of_every_character(subject, form):
    marks = [character for character in CHARACTERS if unicodedata.category(character)[0] == "M"]
    composed = [character for character in CHARACTERS if unicodedata.normalize("NFKD", character) != character]
    texts = ["".join(CHARACTERS), *(f"a\u0345{mark}\u0334\u0301" for mark in marks)]
    texts.append(unicodedata.normalize("NFKD", "".join(composed)))
    subject(revealing(normalizer=getattr(normalizers, form)())).check_encoding(texts + mixtures())


@pytest.mark.parametrize("style", ["qwen", "tekken", "mistral-first", "pythia", "t5"])
def test_long_runs_take_linear_time(subject, style):
    tokenizer = subject(STYLES[style]())
    units = ["a", "A", " ", "\n", " \t", "7", "the", "語", "\u0301\u0323"]
    tokenizer.check_encoding([unit * 5000 + "x" for unit in units])
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    assert all(tokenizer.ask("encode", [(unit * (400_000 // len(unit)) + "x").encode() for unit in units]))
    assert resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before < 20


def test_deep_backtracking_leaves_the_stack(subject):
    subject(byte_level(r"(?:a|bc)+d?|.")).check_encoding(["abc" * 50_000])


def test_template(subject):
    for single, facts in [("<s> $A", [1, 0]), ("$A </s>", [-1, 1]), ("</s> <s> $A <s> </s>", [2, 2])]:
        tokenizer = subject(byte_level(post_processor=template(single)))
        assert tokenizer.ask("describe", [b""]) == [facts]
        for with_template in [False, True]:
            tokenizer.check_encoding(["", "some text"], with_template)


def test_older_spellings_and_ignored_settings(subject):
    tokenizer = metaspace("always")
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(length=64)
    content = json.loads(tokenizer.to_str())
    content["model"]["merges"] = ["#version: 0.2", *(" ".join(pair) for pair in content["model"]["merges"])]
    del content["model"]["type"]
    content["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "add_prefix_space": True}
    subject(content).check(mixtures())


def small_file():
    """Every kind of stage, in a few hundred bytes."""
    tokenizer = assemble(
        models.BPE({"a": 0, "<s>": 1, "</s>": 2, "▁": 3, "▁a": 4, "\n": 5}, [("▁", "a")], unk_token="a"),
        normalizer=normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]),
        pre_tokenizer=pre.Sequence([pre.Split(Regex(r"\s"), "isolated"), pre.Metaspace()]),
        decoder=decoders.Strip(" ", 1, 0),
        post_processor=template(),
    )
    tokenizer.add_tokens(["<new>"])
    return json.loads(tokenizer.to_str())


def split_at(expression):
    return {"type": "Split", "pattern": {"Regex": expression}, "behavior": "Isolated", "invert": False}


def refusal(result, path):
    assert result.returncode == 2, result.stderr
    (line,) = result.stderr.decode(errors="replace").splitlines()
    assert str(path) in line
    return line


@pytest.mark.parametrize(
    ("key", "value", "named"),
    [
        ("version", "2.0", "version 2.0"),
        ("model", {"type": "WordPiece"}, "WordPiece"),
        ("model", {"type": "Unigram"}, "tokens and scores"),
        ("model", {"type": "Unigram", "vocab": [["a", 0.0]]}, "unk_id"),
        ("model", {"type": "Unigram", "vocab": [["a", 0.0]], "unk_id": 1}, "unk_id"),
        ("model", {"type": "Unigram", "vocab": [["a", "b"]]}, "a score"),
        ("normalizer", {"type": "Precompiled", "precompiled_charsmap": "/////wAA"}, "precompiled_charsmap"),
        ("model", {"dropout": 0.1}, "dropout"),
        ("model", {"end_of_word_suffix": "</w>"}, "end_of_word_suffix"),
        ("model", {"continuing_subword_prefix": "##"}, "continuing_subword_prefix"),
        ("model", {"unk_token": "<none>"}, "<none>"),
        ("model", {"merges": ["a a"]}, "merge 1"),
        ("model", {"merges": ["a a a"]}, "two tokens"),
        ("model", {"vocab": {"a": 0, "b": 0}}, "twice"),
        ("model", {"vocab": {"a": 2**40}}, "token id"),
        ("normalizer", {"normalizers": [{"type": "Lowercase"}]}, "Lowercase"),
        ("normalizer", {"normalizers": [{"type": "NFC"}] * 100}, "steps"),
        ("pre_tokenizer", {"type": "BertPreTokenizer"}, "BertPreTokenizer"),
        ("pre_tokenizer", {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "last"}, "last"),
        ("pre_tokenizer", split_at(r"a\h"), r"at '\h'"),
        ("pre_tokenizer", split_at("[a-z&&[^b]]"), "at '&&"),
        ("pre_tokenizer", split_at("a{1,3}+"), "at '{1,3}+'"),
        ("pre_tokenizer", split_at("(a"), "'(a'"),
        ("pre_tokenizer", split_at("(a|aa)+[bc]"), "gave up"),
        ("decoder", {"type": "CTC"}, "CTC"),
        ("post_processor", {"type": "Other"}, "Other"),
        ("post_processor", {"single": []}, "0 times"),
        ("post_processor", {"special_tokens": {"<s>": {"ids": [99]}}}, "no token has"),
    ],
)
def test_refusals_name_their_cause(build, write, key, value, named):
    content = small_file()
    content[key] = content[key] | value if isinstance(value, dict) else value
    path = write(content)
    assert named in refusal(run(build, path, "encode", [b"a" * 100]), path)


def test_missing_file_and_invalid_text(build, write, tmp_path):
    assert "cannot read" in refusal(run(build, tmp_path / "none", "encode"), tmp_path / "none")
    for text in [b"\xff", b"a\xc3", b"\xed\xa0\x80", b"\xe0\x80\x80", b"\xf4\x90\x80\x80"]:
        result = run(build, write(small_file()), "encode", [text])
        assert (result.returncode, result.stderr) == (2, b"the text is not valid UTF-8\n")


def damaged(value):
    """Copies of a JSON value, each with one part of the wrong kind."""
    yield from [None, "" if isinstance(value, str) else "x", -1]
    if isinstance(value, dict):
        for key, member in value.items():
            yield from (value | {key: broken} for broken in damaged(member))
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from ([*value[:index], broken, *value[index + 1 :]] for broken in damaged(item))


def test_damaged_files_never_crash(build, write):
    whole = json.dumps(small_file()).encode()
    for size in range(0, len(whole), 11):
        path = write(whole[:size])
        refusal(run(build, path, "encode"), path)
    for content in damaged(small_file()):
        path = write(json.dumps(content).encode())
        result = run(build, path, "template", [b"a a\n<new>b"])
        assert result.returncode == 0 or refusal(result, path)
