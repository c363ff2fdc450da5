"""`python -m tests.http.other_clients langchain|litellm URL`, in the clients' environment."""

import sys
from typing import Literal

from pydantic import BaseModel

from testbed import pictures

PICTURE = [{"role": "user", "content": [pictures.image_part(pictures.noise(30, 30)), {"type": "text", "text": "Hi"}]}]


class GetWeather(BaseModel):
    """Today's weather in a city."""

    city: Literal["Oslo", "Lima"]


def langchain(url):
    from langchain_core.messages import HumanMessage
    from langchain_openai import ChatOpenAI

    chat = ChatOpenAI(
        base_url=f"{url}/v1", api_key="sesame", model="any", temperature=0, max_tokens=40, stream_usage=True
    )

    whole, (first, *rest) = chat.invoke(PICTURE), chat.stream(PICTURE)
    streamed = sum(rest, first)
    assert whole.content == streamed.content != ""
    assert whole.usage_metadata["output_tokens"] == streamed.usage_metadata["output_tokens"] == 40
    for method in ("json_schema", "function_calling"):
        assert isinstance(chat.with_structured_output(GetWeather, method=method).invoke("Weather?"), GetWeather)

    asked = chat.bind_tools([GetWeather], tool_choice="GetWeather").invoke("Weather?")
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0]["id"], "content": "Snow."}
    assert chat.bind_tools([GetWeather]).invoke([HumanMessage("Weather?"), asked, result]).content


def litellm(url):
    import litellm

    def ask(messages=PICTURE, **options):
        where = {"model": "openai/any", "api_base": f"{url}/v1", "api_key": "sesame"}
        return litellm.completion(messages=messages, **where | {"temperature": 0, "max_tokens": 40} | options)

    whole, streamed = ask(), litellm.stream_chunk_builder(list(ask(stream=True)))
    assert whole.choices[0].message.content == streamed.choices[0].message.content != ""
    assert whole.usage.completion_tokens == 40
    GetWeather.model_validate_json(ask(response_format=GetWeather).choices[0].message.content)

    tools = [{"type": "function", "function": {"name": "weather", "parameters": GetWeather.model_json_schema()}}]
    chunks = ask(tools=tools, tool_choice="required", parallel_tool_calls=False, stream=True)
    asked = litellm.stream_chunk_builder(list(chunks)).choices[0].message
    GetWeather.model_validate_json(asked.tool_calls[0].function.arguments)
    result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "Snow."}
    assert ask([*PICTURE, asked, result], tools=tools).choices[0].message.content

    try:
        ask([{"role": "user", "content": "word " * 1000}])
    except litellm.ContextWindowExceededError:
        pass
    else:
        raise AssertionError("a prompt past the context was taken")


if __name__ == "__main__":
    {"langchain": langchain, "litellm": litellm}[sys.argv[1]](sys.argv[2])
