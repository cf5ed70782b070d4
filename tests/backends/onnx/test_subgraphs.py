"""A step of many tokens runs a few rows at a time."""

import pytest

import sh_compile
from ...models import transformed
from ...promises import MAX_KL, assert_close, assert_rows_independent, mean_kl, random_ids


@pytest.mark.parametrize("settings", [{}, {"kv_bits": 4, "recall": True}], ids=str)
def test_parts_give_what_the_whole_batch_gives(settings, tmp_path, monkeypatch):
    sh_compile.export_onnx(transformed("rotary", 60, **settings), tmp_path)
    lm = sh_compile.load_onnx(tmp_path)
    session = sh_compile.Session(tmp_path)
    prompts = [random_ids(length, seed=length).tolist() for length in (3, 50, 1, 31, 44)]

    def results():
        replies = session.generate(prompts, 4, temperature=0)
        return replies, lm(random_ids(5, 40)).logits, assert_rows_independent(lm, 150)

    whole = results()
    for tokens in (1, 15):
        monkeypatch.setattr("sh_compile.backends.onnx.run.runner.ENOUGH_TOKENS", tokens)
        replies, exact, evicted = results()
        assert replies == whole[0]
        assert_close(exact, whole[1], 0.05 if settings else 1e-5)
        assert mean_kl(evicted, whole[2]) <= MAX_KL
