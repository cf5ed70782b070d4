"""The prompt format in which a model is asked a question about a document."""

from transformers import PreTrainedTokenizerBase

from ..integrations.tokenizing import TransformersTokenizer

Ids = list[int]

PLACEHOLDER = "\x00"  # stands for the user's message while the chat template is rendered


class PromptFormat:
    """Makes a prompt as ``prefix + document + suffix(question)``.

    Document and question are one user message in the tokenizer's chat template. Without a template,
    the document is followed by "Question: ..." and "Answer:".
    """

    def __init__(self, tokenizer: PreTrainedTokenizerBase) -> None:
        self.tokenizer = tokenizer
        self.is_chat = bool(tokenizer.chat_template)
        if self.is_chat:
            message = [{"role": "user", "content": PLACEHOLDER}]
            rendered = TransformersTokenizer(tokenizer).render(message)
            before_message, self._after_question = rendered.split(PLACEHOLDER)
            self.prefix = self.encode(before_message)
            self._before_question = "\n\n"
        else:
            self.prefix = bos_ids(tokenizer)
            self._before_question = "\n\nQuestion: "
            self._after_question = "\nAnswer:\n"

    def suffix(self, question: str) -> Ids:
        """Return the tokens between the document and the model's reply."""
        return self.encode(f"{self._before_question}{question}{self._after_question}")

    def encode(self, text: str) -> Ids:
        """Tokenize a text of any length, and add no special tokens."""
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def bos_ids(tokenizer: PreTrainedTokenizerBase) -> Ids:
    """Return the BOS token in a list if the tokenizer puts it before every text, or else []."""
    return [token for token in tokenizer.encode("a")[:1] if token == tokenizer.bos_token_id]
