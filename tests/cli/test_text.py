"""The text files that the commands read, and the files that they must not write over."""

import codecs
import contextlib
import io
import sys

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from sh_compile.cli import main
from sh_compile.cli.text import read_text
from sh_compile.evaluation import plots

TEXT = "The ferry crossed the río six times a day,\nand it had done so for years. 一😀"
ENCODED = {
    "UTF-8": TEXT.encode(),
    "UTF-8 with a BOM": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.encode("utf-16"),
    "UTF-16, big-endian": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "CR": TEXT.replace("\n", "\r").encode(),
    "CRLF": TEXT.replace("\n", "\r\n").encode(),
    "UTF-16 and CRLF": TEXT.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("name", ENCODED)
def test_text_is_read_as_people_save_it(name, tmp_path, monkeypatch):
    (path := tmp_path / "prompt.txt").write_bytes(ENCODED[name])
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(ENCODED[name])))
    assert read_text(str(path)) == read_text("-") == TEXT


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32"])
def test_other_encodings_are_named(encoding, tmp_path):
    (path := tmp_path / "prompt.txt").write_bytes("The ferry.".encode(encoding))
    with pytest.raises(ValueError, match="UTF-32, or UTF-16 without a byte-order mark"):
        read_text(str(path))


@given(
    st.text("“—Ā一😀é", max_size=3),
    st.text(st.characters(min_codepoint=33, max_codepoint=255), min_size=7),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]),
)
@example("", "Привет", "utf-16-le")  # whose bytes are ASCII, and none is zero
def test_a_text_is_read_rightly_or_refused(tmp_path_factory, first, rest, encoding):
    path = tmp_path_factory.mktemp("text") / "prompt.txt"
    path.write_bytes(f"{first}{rest}".encode(encoding))
    is_supported = encoding in ("utf-8", "utf-8-sig", "utf-16")
    with contextlib.nullcontext() if is_supported else pytest.raises(ValueError, match="Save it"):
        assert read_text(str(path)) == f"{first}{rest}"


@pytest.mark.parametrize(
    ("command", "flag", "name"),
    [
        ("calibrate", "-o", "book.txt"),
        ("eval", "--json", "book.json"),
        ("eval", "--plot", "book.pdf"),
        ("eval", "--plot-recall", "book.svg"),
        ("inspect", "--plot", "book.png"),
    ],
)
def test_no_output_replaces_an_input_or_another_kind_of_file(command, flag, name, tmp_path, capsys):
    for path in (tmp_path / name, tmp_path / "other.txt"):
        path.write_text(TEXT)
    for text in (tmp_path / name, tmp_path / "other.txt"):
        assert main([command, str(tmp_path), "--text", str(text), flag, str(tmp_path / name)]) == 1
        said = capsys.readouterr().err
        assert "is also an input" in said or "is not overwritten" in said
        assert (tmp_path / name).read_text() == TEXT


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_a_plot_replaces_an_earlier_one(suffix, tmp_path):
    versions = set()
    for title in ("first", "second"):
        plots._save(plots._figure(title, 1, 1), tmp_path / f"plot.{suffix}")
        versions.add((tmp_path / f"plot.{suffix}").read_bytes())
    assert len(versions) == 2
