"""SentencePiece models and tiktoken files, against their own libraries."""

import base64
import io
import json
import random
from array import array
from functools import cache
from unittest.mock import patch

import pytest
import sentencepiece
import tiktoken
from test_tokenizer import SAMPLE, ask, mixtures, refusal, run, train
from tiktoken_ext import openai_public
from transformers.convert_slow_tokenizer import bytes_to_unicode

LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
}
RUNS = [character * count + "x" for character in " =.l" for count in range(1, 40)]
PLAIN = [text for text in [SAMPLE, *RUNS, *mixtures()] if "<" not in text]


@cache
def trained(size=1500, **options):
    file = io.BytesIO()
    lines = SAMPLE.splitlines() + RUNS * 5 if size > 300 else ["a tiny text"]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=file, vocab_size=size, minloglevel=2, **LLAMA | options
    )
    return file.getvalue()


def written(path, content):
    path.write_bytes(content)
    return path


def check(build, path, texts, encode, decode=None):
    found = ask(build, path, "encode", [text.encode() for text in texts])
    wrong = [text for text, ids in zip(texts, found, strict=True) if ids != encode(text)]
    assert not wrong, ascii(min(wrong, key=len)[:200])
    if decode:
        assert ask(build, path, "decode", [array("i", ids).tobytes() for ids in found]) == list(map(decode, found))


@pytest.mark.parametrize("options", [{}, {"add_dummy_prefix": False}, {"byte_fallback": False}], ids=str)
def test_sentencepiece(build, tmp_path, options):
    oracle = sentencepiece.SentencePieceProcessor(model_proto=trained(**options))
    decode = None if "byte_fallback" in options else oracle.decode  # it spells the unknown token in its own way
    check(build, written(tmp_path / "tokenizer.model", trained(**options)), PLAIN, oracle.encode, decode)


def test_equal_scores_merge_from_the_left(build, tmp_path):
    """Llama's runs of spaces all have one score."""
    model = trained()
    for score in range(1, 1500):
        model = model.replace(*(b"\x15" + array("f", [value]).tobytes() for value in (-score, -(score // 200) - 0.5)))
    oracle = sentencepiece.SentencePieceProcessor(model_proto=model)
    assert oracle.get_score(1000) == oracle.get_score(1001)
    check(build, written(tmp_path / "tokenizer.model", model), PLAIN, oracle.encode)


def test_arctics_settings_rename_two_pieces(kvcal, tmp_path):
    oracle = sentencepiece.SentencePieceProcessor(model_proto=trained())
    written(tmp_path / "tokenizer.model", trained())
    (tmp_path / "text").write_text("<|im_start|>user\nIt is<|im_end|>")

    def ids(**settings):
        added = {"1498": {"content": "<|im_start|>"}, "1499": {"content": "<|im_end|>"}}
        (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added, **settings}))
        return list(map(int, kvcal.output("tokenize", "--model", tmp_path, "--text", "text").split()))

    text = [1498, *oracle.encode("user\nIt is"), 1499]
    assert ids() == [oracle.bos_id(), *text]
    assert ids(add_bos_token=False) == text
    assert ids(bos_token="<|im_end|>", eos_token={"content": "<|im_start|>"}, add_eos_token=True) == [1499, *text, 1498]
    assert ids(bos_token="<|im_start|>") == text


def ranks():
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocabulary = train(True)[0]
    tokens = [bytes(map(byte_of.get, token)) for token in sorted(vocabulary, key=vocabulary.get)]
    return {token: rank for rank, token in enumerate(tokens)}


def rank_file(count=None):
    return b"".join(b"%s %d\n" % (base64.b64encode(token), rank) for token, rank in list(ranks().items())[:count])


def test_tiktoken(build, tmp_path):
    with patch.object(openai_public, "load_tiktoken_bpe", return_value=ranks()):
        oracle = tiktoken.Encoding(**openai_public.cl100k_base())
    texts = [SAMPLE, *RUNS, *mixtures(), *oracle.special_tokens_set]
    path = written(tmp_path / "cl100k_base.tiktoken", rank_file())
    check(build, path, texts, lambda text: oracle.encode(text, allowed_special="all"), oracle.decode)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.model", lambda: trained(1200, model_type="unigram"), "not BPE"),
        ("a.model", lambda: trained(1200, normalization_rule_name="nfkc"), "rewrites"),
        ("a.model", lambda: trained(1200, remove_extra_whitespaces=True), "rewrites"),
        ("a.model", lambda: trained(1200, bos_id=-1), "no bos_token"),
        ("a.model", lambda: trained()[:5000], "truncated"),
        ("a.model", rank_file, "not a SentencePiece model"),
        ("o200k_base.tiktoken", rank_file, "cl100k_base.tiktoken"),
        ("cl100k_base.tiktoken", lambda: rank_file(300) + b"YQ== 7", "line 301"),
        ("cl100k_base.tiktoken", lambda: rank_file(300) + base64.b64encode(b"<s>") + b" 300", "twice"),
        ("cl100k_base.tiktoken", lambda: rank_file(100), "all 256 bytes"),
    ],
)
def test_refusals_name_their_cause(build, tmp_path, name, content, cause):
    path = written(tmp_path / name, content())
    assert cause in refusal(run(build, path, "encode"), path)


@pytest.mark.parametrize("name", ["a.model", "cl100k_base.tiktoken"])
def test_damaged_files_never_crash(build, tmp_path, name):
    whole = trained(15, byte_fallback=False) if name == "a.model" else rank_file(300)
    generator = random.Random(0)
    for _ in range(60):
        mutant = bytearray(whole)
        mutant[generator.randrange(len(whole))] = generator.choice([0, 255, 32, 61, generator.randrange(256)])
        path = written(tmp_path / name, mutant)
        result = run(build, path, "template", ["a tiny é<s>".encode()])
        assert result.returncode == 0 or (result.returncode == 2 and str(path).encode() in result.stderr)
