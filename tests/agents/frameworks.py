"""`python -m tests.agents.frameworks NAME URL`, in the clients' environment. Each library is on its defaults."""

import asyncio
import os
import sys
from typing import Literal

from pydantic import BaseModel

ANSWER = "It snows."
looked_up = []


class Forecast(BaseModel):
    snow: bool


def weather(city: Literal["Oslo", "Lima"], exact: bool = False) -> str:
    """Today's weather in a city."""
    looked_up.append(city)
    return "Snow"


def agents_sdk(url):
    from agents import Agent, Runner, function_tool

    agent = Agent(name="Forecaster", instructions="Be brief.", tools=[function_tool(weather)])

    async def converse():
        first = await Runner.run(agent, "Weather?")
        assert (first.final_output, len(looked_up)) == (ANSWER, 1)
        assert first.context_wrapper.usage.requests == 2
        second = await Runner.run(agent, [*first.to_input_list(), {"role": "user", "content": "And tomorrow?"}])
        assert (second.final_output, len(looked_up)) == (ANSWER, 2)
        assert isinstance((await Runner.run(agent.clone(output_type=Forecast), "Weather?")).final_output, Forecast)

        run = Runner.run_streamed(agent, "Weather?")
        kinds = [event.item.type async for event in run.stream_events() if event.type == "run_item_stream_event"]
        assert (kinds, run.final_output) == (["tool_call_item", "tool_call_output_item", "message_output_item"], ANSWER)

    asyncio.run(converse())


def pydantic_ai(url):
    from pydantic_ai import Agent

    agent = Agent("openai:any", instructions="Be brief.", tools=[weather])
    assert type(agent.model).__name__ == "OpenAIResponsesModel"

    first = agent.run_sync("Weather?")
    assert (first.output, len(looked_up)) == (ANSWER, 1)
    assert agent.run_sync("And tomorrow?", message_history=first.all_messages()).output == ANSWER
    assert isinstance(Agent("openai:any", output_type=Forecast).run_sync("Weather?").output, Forecast)
    assert "".join(agent.run_stream_sync("Weather?").stream_text(delta=True)) == ANSWER
    assert len(looked_up) == 3


def mistralai(url):
    from mistralai.client import Mistral

    client = Mistral(server_url=url, api_key="sesame")
    [card] = client.models.list().data
    assert (card.capabilities.vision, card.max_context_length) == (True, 640)
    assert client.models.retrieve(model_id=card.id).id == card.id

    tools = [{"type": "function", "function": {"name": "forecast", "parameters": Forecast.model_json_schema()}}]
    ask = {"model": card.id, "messages": [{"role": "user", "content": "Weather?"}], "tools": tools}
    pieces = [call for event in client.chat.stream(**ask) for call in event.data.choices[0].delta.tool_calls or []]
    assert "".join(piece.function.name for piece in pieces) == "forecast"
    Forecast.model_validate_json("".join(piece.function.arguments for piece in pieces))

    asked = client.chat.complete(**ask).choices[0].message
    ask["messages"] += [asked, {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": "Snow"}]
    assert client.chat.complete(**ask).choices[0].message.content == ANSWER
    ask["messages"].append({"role": "assistant", "content": "It", "prefix": True})
    assert client.chat.complete(**ask).choices[0].message.content == ANSWER.removeprefix("It")
    parsed = client.chat.parse(model=card.id, messages=ask["messages"][:1], response_format=Forecast)
    assert isinstance(parsed.choices[0].message.parsed, Forecast)


if __name__ == "__main__":
    os.environ.update(OPENAI_BASE_URL=f"{sys.argv[2]}/v1", OPENAI_API_KEY="sesame")
    {"agents_sdk": agents_sdk, "pydantic_ai": pydantic_ai, "mistralai": mistralai}[sys.argv[1]](sys.argv[2])
