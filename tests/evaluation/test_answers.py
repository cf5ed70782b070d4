"""The documents hold their answers, and the scores follow the replies."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import sh_compile
from sh_compile.evaluation.answers import holds_answer, repeated_share, score_document
from sh_compile.evaluation.documents import Document, Question, build_documents
from sh_compile.evaluation.prefilled import prefill_with
from sh_compile.evaluation.prompts import PromptFormat
from .. import zoo
from ..models import byte_tokenizer

TOKENIZER = byte_tokenizer()


@given(st.integers(1500, 5000), st.sampled_from(["facts", "reworded", "look-alike", "chain"]))
def test_a_document_has_its_length_and_each_answer(length, task):
    made = list(build_documents([task], [TOKENIZER.encode("x" * length)], TOKENIZER, 25))
    assert [q.task for d in made for q in d.questions] == [task] * 25
    for document in made:
        assert len(document.tokens) == length
        assert all(holds_answer(TOKENIZER.decode(document.tokens), q) for q in document.questions)


def test_an_answer_counts_only_whole():
    question = Question("facts", "", ("12345",))
    replies = "It is 12345.", "It is 123456.", "It is 912345.", "It is 12345"
    assert [holds_answer(reply, question) for reply in replies] == [True, False, False, False]
    assert repeated_share([1, 2, 3, 4] * 2) == pytest.approx(1 / 5)


def test_scores_are_those_of_the_original_while_nothing_is_evicted():
    model = zoo.build("llama", vocab_size=257, max_position_embeddings=512)
    prompt_format = PromptFormat(TOKENIZER)
    lm = sh_compile.transform(model, 400, backend="eager", recall=True)
    tokens = TOKENIZER.encode("The ferry crossed the river six times a day. " * 2)
    prompt = torch.tensor([prompt_format.prefix + tokens + prompt_format.suffix("Why?")])
    reply = model.generate(prompt, max_new_tokens=10, eos_token_id=None)[0, -10:].tolist()
    spoilt = [*reply[:6], reply[6] ^ 1, *reply[7:]]
    questions = [Question("quotation", "Why?", target=ids) for ids in (reply, spoilt)]
    questions += [Question("squad", "Why?", target=reply), Question("summary", "Why?")]
    questions += [Question("facts", text, ("no such answer",)) for text in ("Why?", "And when?")]
    systems = {"full": prefill_with(model), "ours": prefill_with(lm)}
    scores = {}
    for score in score_document(systems, prompt_format, Document(tokens, questions)):
        scores.setdefault(score.measure, {}).setdefault(score.system, []).append(score)

    whole = torch.cat([prompt, torch.tensor([reply])], 1)
    loss = -model(whole).logits[0, -11:-1].log_softmax(-1)[range(10), reply].sum().item()
    for system in systems:
        assert [score.value for score in scores["quotation"][system]] == [1, 0.6]
        assert scores["squad loss"][system][0].value == pytest.approx(loss, rel=1e-3)
        assert scores["summary KL"][system][0].value == pytest.approx(0, abs=1e-5)
    for measure in ("facts", "summary repeats"):
        full, ours = ([score.reply for score in scores[measure][system]] for system in systems)
        assert full == ours and all(full)
