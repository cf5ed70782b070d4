"""Small chat templates, one for each family of the syntaxes in which models call tools."""

from sh_compile.generation import Tokenizer
from . import vocabularies

SPECIAL = "<|im_start|>", "<|im_end|>", "</s>", "[CALLS]", "[ARGS]", "<|channel|>", "<|message|>"
PLAIN = "<think>", "</think>", "<tool_call>", "</tool_call>", "<|q|>"

_FRAME = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}REASONING\
{% if m.tool_calls %}CALLS{% else %}CONTENT{% endif %}<|im_end|>
{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}PROMPT{% endif %}"""
_THINK = "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
_EACH = "{% for call in m.tool_calls %}{% set f = call.function %}"
_ARGUMENTS = "{% for key, value in f.arguments.items() %}"
_COMMA = "{{ '' if loop.last else ', ' }}{% endfor %}"
_ONE = "{{ raise_exception('one call at a time') if m.tool_calls | length > 1 }}" + _EACH


def _template(calls, reasoning=_THINK, content="{{ m.content }}", prompt=""):
    parts = {"REASONING": reasoning, "CONTENT": content, "PROMPT": prompt, "CALLS": calls}
    source = _FRAME
    for name, part in parts.items():
        source = source.replace(name, part, 1)
    return source


TEMPLATES = {
    "json in tags": _template(
        "{{ m.content }}" + _EACH + "{{ '\\n' if m.content or not loop.first }}<tool_call>\n"
        "{{ f | tojson }}\n</tool_call>{% endfor %}",
        prompt="{{ '<think>\\n\\n</think>\\n\\n' if enable_thinking is false }}{{ mood }}",
    ),
    "json in a list, with ids": _template(
        "[CALLS][" + _EACH + '{"index": {{ loop.index0 }}, "name": "{{ f.name }}", "arguments": '
        '{{ f.arguments | tojson }}, "id": "{{ call.id }}"}' + _COMMA + "]"
    ),
    "bare json": _template(_ONE + "{{ f | tojson }}{% endfor %}", reasoning=""),
    "json as text": _template(_EACH + "[CALLS]{{ f.name + '[ARGS]' + f.arguments }}{% endfor %}"),
    "xml": _template(
        "{{ m.content }}" + _EACH + "<function={{ f.name }}>\n" + _ARGUMENTS + "<parameter="
        "{{ key }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>{% endfor %}",
        prompt="<think>\n",
    ),
    "python": _template(
        "<tool_call>[" + _EACH + "{{ f.name }}(" + _ARGUMENTS + "{{ key }}={{ value | tojson }}"
        f"{_COMMA}){_COMMA}]</tool_call>"
    ),
    "quoted by tokens": _template(
        _EACH + "<tool_call>call:{{ f.name }}{{ '{' }}" + _ARGUMENTS + "{{ key }}:"
        "{% if value is string %}<|q|>{{ value }}<|q|>{% else %}{{ value | tojson }}{% endif %}"
        + _COMMA
        + "}</tool_call>{% endfor %}"
    ),
    "channels": _template(
        _ONE + " to={{ f.name }}<|channel|>json<|message|>{{ f.arguments | tojson }}{% endfor %}",
        reasoning="{% if m.reasoning_content %}<|channel|>analysis<|message|>"
        "{{ m.reasoning_content }}<|im_end|><|im_start|>assistant{% endif %}",
        content="{{ '<|channel|>final<|message|>' if m.role == 'assistant' }}{{ m.content }}",
    ),
}


def tokenizer(name="json in tags", kind="byte-level", source=None):
    core = vocabularies.build(kind, SPECIAL, PLAIN)
    return Tokenizer(core, source or TEMPLATES[name], {"eos_token": "</s>"})
