"""Has a template render a reply, and parses that text back as if a model had written it."""

import json

import numpy as np

from sh_compile.generation import ChatOptions, ReplyFactory, Request, SamplingParams, Text
from sh_compile.generation.sampler import Sample
from sh_compile.runtime import Device, shared_length

QUESTION = [{"role": "user", "content": "Is it raining?"}]
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "Its name.", "maxLength": 30},
        "days": {"type": "integer", "description": "Ahead.", "minimum": 0, "maximum": 9},
        "hours": {
            "type": "array",
            "description": "Which.",
            "items": {"type": "number"},
            "maxItems": 3,
        },
        "unit": {"type": "string", "description": "Which.", "enum": ["C", "F"]},
        "wind": {"type": "boolean", "description": "Too."},
    },
    "required": ["city"],
}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "weather", "description": "Now.", "parameters": WEATHER},
    },
    {"type": "function", "function": {"name": "weather_map", "description": "A map."}},
]


def calling(*calls, **fields):
    """Return an assistant's message with calls, each a name and its arguments."""
    tool_calls = [
        {"id": f"abcdefgh{number}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for number, (name, arguments) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": tool_calls, **fields}


def calls_of(reply):
    functions = [call["function"] for call in reply.tool_calls]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


class Replies:
    """Replies to ``QUESTION``, with one tokenizer."""

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer
        self.end = tokenizer.core.get_vocab_size()  # an end token that no template writes
        self.factory = ReplyFactory(self.end + 1, Device(), tokenizer)

    def request(self, max_new_tokens=10**6, **options):
        options = ChatOptions.checked(**options)
        prompt = np.array(self.tokenizer.encode_chat(QUESTION, options=options))
        params = SamplingParams(max_new_tokens=max_new_tokens, eos_token_id=self.end)
        output_format = self.factory.formats.for_request(prompt, options, params, is_chat=True)
        return Request(0, prompt, {0: params}, is_chat=True, output_format=output_format)

    def rendered(self, message, **options):
        """Return the text of a message's turn, from where it departs from the prompt for it."""
        options = ChatOptions.checked(**options)
        template = self.tokenizer.template_for(options)
        prompt = "".join(template.render(QUESTION, options))
        turn = "".join(template.render([*QUESTION, message], options, add_generation_prompt=False))
        prompt, turn = (text.rpartition(QUESTION[0]["content"])[2] for text in (prompt, turn))
        start = shared_length(list(prompt), list(turn))
        opened = turn.rfind("<", 0, start)
        if start < len(prompt) and opened > turn.rfind(">", 0, start):  # inside a tag
            start = opened
        # The prompt may end later than it departs, as after a system turn that the template adds.
        last_tag = prompt[prompt.rfind("<") :].strip()
        name = turn.find("weather", start)
        if last_tag.endswith(">") and last_tag in turn[start : max(name, start)]:
            start = turn.index(last_tag, start) + len(last_tag)
        return turn[start:]

    def ids(self, text, cuts=()):
        """Tokenize a text in pieces. No control token is cut, and no piece gains a space."""
        ids = []
        offset = 0
        for index, part in enumerate(self.tokenizer.controls.pattern.split(text)):
            if index % 2:
                ids.append(self.tokenizer.controls.id_of[part])
            else:
                own = sorted({cut - offset for cut in cuts if 0 < cut - offset < len(part)})
                for start, stop in zip([0, *own], [*own, len(part)], strict=True):
                    ids += self._piece(part[start:stop])
            offset += len(part)
        return ids

    def parsed(self, request, ids):
        reply = self.factory.start(request, 0, 0)
        return Text.of([reply.append(Sample(token, [])) for token in [*ids, self.end]])

    def sampled(self, request, seed, opening=()):
        """Return a reply of the ids ``opening``, and then random ones that the grammar allows."""
        random = np.random.default_rng(seed)
        reply = self.factory.start(request, 0, 0)
        closers = [*self.tokenizer.controls.ids, self.end, *self.ids('"'), *self.ids("'")]
        outputs = []
        while not reply.is_finished:
            scores = random.gumbel(size=self.end + 1).astype(np.float32)
            scores[closers] += 4
            scores[list(opening[len(outputs) :][:1])] += 1e9
            for processor in reply.sampling.processors:
                processor.process(scores)
            token = int(scores.argmax())
            for processor in reply.sampling.processors:
                processor.accept(token)
            outputs.append(reply.append(Sample(token if np.isfinite(scores[token]) else None, [])))
        assert [output.token for output in outputs[: len(opening)]] == list(opening)
        return Text.of(outputs)

    def _piece(self, text):
        ways = self.tokenizer.encode_continuation(text)
        return next(
            x for x in ways if b"".join(map(self.tokenizer.token_bytes, x)) == text.encode()
        )
