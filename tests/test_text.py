"""Text is read as it was saved, and comes back from the vocabulary as it was written."""

import gzip
import io
import os
import tracemalloc

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from runs import write_text

from fusedformer.transformer.data import text as reading
from fusedformer.transformer.data import tokenizer as tokenizing
from fusedformer.transformer.data.text import MAX_LINE_BYTES, ParallelText, read_lines
from fusedformer.transformer.data.tokenizer import Tokenizer
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.model.special_tokens import END


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain", b"a b\n\nc\n"),
        ("bom", b"\xef\xbb\xbfa b\n\nc\n"),
        ("crlf", b"a b\r\n\r\nc\r\n"),
        ("unended", b"a b\n\nc"),
        ("unpacked.gz", b"a b\n\nc"),
        *((name, gzip.compress(b"a b\n\nc\n", mtime=0)) for name in ("x.gz", "X.GZ", "x")),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_people_save_them(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert list(read_lines(tmp_path / name)) == ["a b", "", "c"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("text", ["one", "one\r\ntwo\r\n", "да\nщи\n", "世界\n"])
def test_wide_encodings_are_refused(tmp_path, encoding, text):
    (tmp_path / "wide").write_bytes(text.encode(encoding))
    with pytest.raises(InputError, match="save the text as UTF-8"):
        list(read_lines(tmp_path / "wide"))


@given(lines=st.lists(st.text("aä世 \t\u2028"), max_size=8), block=st.integers(1, 9))
def test_lines_do_not_depend_on_where_blocks_end(lines, block):
    stream = io.BytesIO("".join(f"{line}\r\n" for line in lines).encode())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "_BLOCK_BYTES", block)
        assert [line for found in reading.decode_blocks(stream, "") for line in found] == lines


def test_a_pipe_gives_all_that_waits_in_it_and_waits_for_no_more():
    readable, writable = os.pipe()
    with open(readable, "rb") as reader, open(writable, "wb", buffering=0) as writer:
        blocks = reading.decode_blocks(reader, "")
        writer.write(b"a\n" * 1000 + b"b")
        assert next(blocks) == ["a"] * 1000
        writer.write(b"c\n")
        assert next(blocks) == ["bc"]


def test_a_long_line_is_refused_in_bounded_memory(tmp_path):
    longest = b"a" * MAX_LINE_BYTES
    (tmp_path / "bomb.gz").write_bytes(
        gzip.compress(longest + b"\n") + gzip.compress(longest) * 2048
    )
    lines = read_lines(tmp_path / "bomb.gz")
    tracemalloc.start()
    try:
        assert len(next(lines)) == MAX_LINE_BYTES
        with pytest.raises(InputError, match=r"bomb.gz, line 2: over the limit of 1,048,576 bytes"):
            next(lines)
        assert tracemalloc.get_traced_memory()[1] < 16 * MAX_LINE_BYTES
    finally:
        tracemalloc.stop()


def parallel(folder, *contents):
    paths = tuple(folder / f"side{index}" for index in range(len(contents)))
    for path, content in zip(paths, contents, strict=True):
        path.write_text(content)
    return ParallelText([paths])


@pytest.mark.parametrize(
    "contents",
    [("a\nb\n\n \n", "1\n2"), ("a\nb", "1\n2\n\n"), ("a\t1\nb\t2\n",), ("a\t1\t\r\nb\t2\t",)],
)
def test_pairs_as_people_save_them(tmp_path, contents):
    assert list(parallel(tmp_path, *contents).pairs()) == [("a", "1"), ("b", "2")]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (("a\n\nc\n\n", "1\n"), "side0 has 3 lines but .*side1 has 1"),
        (("a\t1\nb 2\n",), "side0, line 2: 0 tabs"),
        (("a\tb\t1\n",), "side0, line 1: 2 tabs"),
    ],
)
def test_pairs_that_do_not_line_up_are_refused(tmp_path, contents, message):
    with pytest.raises(InputError, match=message):
        parallel(tmp_path, *contents).survey()


def learn(text, vocab_size=400):
    return Tokenizer.learn(text, text.survey(), vocab_size)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return learn(ParallelText([write_text(tmp_path_factory.mktemp("text"))]))


@given(line=st.text(st.characters(codec="utf-8") | st.sampled_from(" \u2581one")).filter(str.strip))
@example(line="10\u2076 m\u00b2 \uff0c\uff1f a\u200cb \u20ac < e\u0301 \u00a0")
@example(line="  \u2581a\u2581\u2581 b\t\u2585 <s> </s> <unk> <0x41> ")
def test_any_text_comes_back_as_it_was_written(tokenizer, line):
    (tokens,) = tokenizer.encode([line])
    assert tokenizer.decode(tokens) == line
    assert min(tokens) > END


@pytest.mark.parametrize(
    "line",
    ["quokka " * 2000, "quokka" * 20000, "\u2585 quokka"],
    ids=["long line", "long word", "reserved mark"],
)
def test_every_line_is_learned_from(tmp_path, line):
    tokenizer = learn(parallel(tmp_path, f"a\n{line}\n", "1\n2\n"))
    assert len(tokenizer.encode(["quokka"])[0]) <= 2


def test_sampling_does_not_fall_in_step_with_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "_MOST_PAIRS", 100)
    tokenizer = learn(parallel(tmp_path, "\nquokka\n\nwombat\n" * 100, "\n1\n\n2\n" * 100))
    assert [len(tokens) for tokens in tokenizer.encode(["quokka", "wombat"])] == [1, 1]


def test_the_byte_tokens_count_unless_they_leave_no_room(tmp_path):
    text = ParallelText([write_text(tmp_path)])
    assert (len(learn(text, 300)), len(learn(text, 64))) == (300, 64 + 256)
