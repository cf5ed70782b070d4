"""Real clients against the server: OpenAI's, LangChain, and lm-evaluation-harness."""

import json
import re
from pathlib import Path

import openai
import pydantic
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import sh_compile
from .. import models
from ..generation import scripted, tool_templates
from ..generation.parsing import QUESTION, TOOLS
from ..generation.vocabularies import STORY
from .running import KEY, in_process, serving

PAGE = (Path(__file__).parents[2] / "docs" / "serving.md").read_text(encoding="utf-8")
ASKED = {"model": "qwen", "messages": QUESTION}


class City(pydantic.BaseModel):
    name: str
    country: str


class weather(pydantic.BaseModel):
    """Say what the weather is."""

    city: str


def reply_to(prompt):
    """The scripted model calls for two cities, and then repeats what it has been told."""
    results = re.findall(r"<\|im_start\|>tool\n(.*?)<\|im_end\|>", prompt)
    if results:
        return f"I hear: {' '.join(results)}</s>"
    if "<|im_start|>tools" not in prompt:
        return '<think>Hm.</think>{"name": "Oslo", "country": "Norway"}</s>'
    calls = [{"name": "weather", "arguments": {"city": city}} for city in ("Oslo", "Lima")]
    return "\n".join(f"<tool_call>\n{json.dumps(call)}\n</tool_call>" for call in calls) + "</s>"


@pytest.fixture(scope="module")
def server():
    with pytest.MonkeyPatch.context() as patch:
        model = scripted.model(patch, tool_templates.tokenizer(), reply_to)
        with in_process(model, model_name="qwen") as server:
            yield server


def run_example(heading, client):
    code = re.search(rf"## {heading}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1]
    names = {"client": client}
    exec(code, names)
    return names


def test_the_tool_loop_of_the_docs(server, capsys):
    names = run_example("Tools", server.client)
    assert capsys.readouterr().out == "I hear: Rain in Oslo. Rain in Lima.\n"
    assert names["choice"].finish_reason == "stop"


def test_the_structured_reply_of_the_docs(server):
    city = run_example("Structured replies", server.client)["city"]
    assert (city.name, city.country) == ("Oslo", "Norway")


def test_calls_have_the_shapes_of_the_specification(server):
    create = server.client.chat.completions.create
    whole = ChatCompletion.model_validate(create(tools=TOOLS, **ASKED).to_dict(), strict=True)
    (choice,) = whole.choices
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    chunks = [
        ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True).choices[0]
        for chunk in create(tools=TOOLS, stream=True, **ASKED)
    ]
    streamed = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
    assert [(call.index, call.function.arguments) for call in streamed] == [
        (index, call.function.arguments) for index, call in enumerate(choice.message.tool_calls)
    ]
    assert (len(streamed), chunks[-1].finish_reason) == (2, "tool_calls")
    single = create(tools=TOOLS, parallel_tool_calls=False, **ASKED).choices[0]
    assert len(single.message.tool_calls) == 1


def test_a_streamed_tool_loop_with_parsed_arguments(server):
    messages = list(QUESTION)
    for _ in range(2):
        tools = [openai.pydantic_function_tool(weather)]
        with server.client.chat.completions.stream(
            model="qwen", messages=messages, tools=tools
        ) as stream:
            message = stream.get_final_completion().choices[0].message
        messages.append(message)
        for call in message.tool_calls or ():
            city = call.function.parsed_arguments.city
            messages.append({"role": "tool", "tool_call_id": call.id, "content": city})
    assert message.content == "I hear: Oslo Lima"


def test_a_streamed_structured_reply_has_its_reasoning_apart(server):
    with server.client.chat.completions.stream(response_format=City, **ASKED) as stream:
        message = stream.get_final_completion().choices[0].message
    assert (message.parsed, message.reasoning_content) == (
        City(name="Oslo", country="Norway"),
        "Hm.",
    )


def test_langchain(server, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_core.messages import ToolMessage
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(model="qwen", base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
    agent = chat.bind_tools([weather])
    first = agent.invoke(QUESTION)
    assert [call["args"] for call in first.tool_calls] == [{"city": "Oslo"}, {"city": "Lima"}]
    results = [ToolMessage("Sun.", tool_call_id=call["id"]) for call in first.tool_calls]
    assert agent.invoke([*QUESTION, first, *results]).content == "I hear: Sun. Sun."
    opening, *others = agent.stream(QUESTION)
    assert [call["args"]["city"] for call in sum(others, opening).tool_calls] == ["Oslo", "Lima"]

    for method in ("json_schema", "json_mode"):
        assert chat.with_structured_output(City, method=method).invoke(QUESTION).name == "Oslo"
    by_call = chat.with_structured_output(weather, method="function_calling")
    assert by_call.invoke(QUESTION) == weather(city="Oslo")


@pytest.mark.slow
def test_the_harness_scores_a_served_model_as_it_does_in_process(exported, tmp_path, monkeypatch):
    import lm_eval
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI
    from lm_eval.tasks import TaskManager

    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    words = STORY.split()
    items = [
        {"text": " ".join(words[n : 3 * n + 5]), "choices": words[3 * n + 5 :][:3], "label": 0}
        for n in range(0, 40, 2)  # the later ones are far past the budget
    ]
    (tmp_path / "items.json").write_text(json.dumps(items))
    task = {
        "task": "next_word",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "items.json")}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }

    def score(model):
        manager = TaskManager(include_defaults=False)
        found = lm_eval.simple_evaluate(model, tasks=[dict(task)], task_manager=manager)
        answers = [x for sample in found["samples"]["next_word"] for x in sample["filtered_resps"]]
        return found["results"]["next_word"]["acc,none"], [value for value, _ in answers]

    lm = sh_compile.load(exported)
    accuracy, likelihoods = score(HFLM(lm, tokenizer=models.byte_tokenizer(), backend="causal"))
    with serving(exported, tmp_path / "log") as server:
        url = f"{server.url}/v1/completions"
        settings = {"tokenizer": str(exported), "tokenizer_backend": "huggingface", "batch_size": 4}
        served = score(LocalCompletionsAPI(base_url=url, model="tiny", **settings))
    assert served == (accuracy, pytest.approx(likelihoods, abs=1e-3)) and len(likelihoods) == 60
