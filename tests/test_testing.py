"""The checks that users run on their own models."""

import pytest

from sh_compile.passes.ir.show import watch_passes
from sh_compile.testing import assert_parity, assert_snapshot
from . import plain
from .models import original, program, transformed


def test_parity_fails_for_another_model():
    with pytest.raises(AssertionError, match="logits differ"):
        assert_parity(plain.nano(), transformed("rotary"))


def test_a_snapshot_is_written_only_on_request_and_shows_what_has_changed(tmp_path):
    path = tmp_path / "graphs" / "model.txt"
    lm = transformed("rotary")
    with pytest.raises(AssertionError, match=r"no snapshot .*renew=True"):
        assert_snapshot(lm, path)
    assert_snapshot(lm, path, renew=True)
    assert_snapshot(transformed("rotary"), path)
    kept = path.read_text()
    with pytest.raises(AssertionError, match=r"(?m)^-.*track_importance\("):
        assert_snapshot(transformed("rotary", policy="window"), path)
    assert path.read_text() == kept
    with pytest.raises(ValueError, match="takes the result of"):
        assert_snapshot(original("rotary"), path)


def test_a_snapshot_may_be_saved_as_windows_does(tmp_path):
    (path := tmp_path / "model.txt").write_bytes("one\r\ntwo".encode("utf-8-sig"))
    assert_snapshot("one\ntwo", path)
    with pytest.raises(AssertionError, match=r"\+three"):
        assert_snapshot("one\nthree", path)


def test_passes_are_watched_only_within_the_block():
    program("rotary")
    with watch_passes() as changes:
        transformed("rotary")
    change = changes["insert_cache"]
    assert "= attention(" in change.before and "= attention(" not in change.after
    assert "embedding(" in change.after and "embedding(" not in change.diff
    transformed("rotary", kv_bits=4)
    assert changes["insert_cache"] is change
