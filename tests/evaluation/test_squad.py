"""The documents and questions that are made from a SQuAD file."""

from sh_compile.evaluation.squad import Paragraph, squad_documents


def encode(text):
    return list(text.encode())


def test_a_last_paragraph_that_just_fills_a_document_is_asked_about():
    paragraph = Paragraph(context="Ann sings.", qas=[{"question": "Who?", "answer": "Ann"}])
    tokens = encode("Ann sings.\n\n")
    (document,) = squad_documents([[paragraph]], encode, length=len(tokens), cases=1)
    assert document.tokens == tokens
    assert [question.text for question in document.questions] == ["Who?"]
