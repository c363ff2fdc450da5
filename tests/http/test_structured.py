"""Schemas and tools through the real openai client. Only the decoder can make the miniature's noise fit them."""

import enum
import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel, Field

from tests.http.helpers import HELLO, schema_format, user


class Room(enum.Enum):
    HALL = "hall"
    KITCHEN = "🦒 kuchnia 台所"  # several tokens to a character


class Lamp(BaseModel):
    room: Room
    brightness: int | None = Field(ge=1, le=5)


class SetLamp(BaseModel):
    lamp: Lamp
    on: bool


class GetWeather(BaseModel):
    city: Literal["Oslo", "Lima"]


TOOLS = [openai.pydantic_function_tool(SetLamp), openai.pydantic_function_tool(GetWeather)]
OPTIONS = {"model": "any", "temperature": 0, "max_tokens": 200}
ONE_CALL = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}


def test_parse_gives_a_pydantic_model_streamed_or_not(client):
    whole = client.chat.completions.parse(messages=HELLO, response_format=SetLamp, **OPTIONS).choices[0]
    with client.chat.completions.stream(messages=HELLO, response_format=SetLamp, **OPTIONS) as stream:
        streamed = stream.get_final_completion().choices[0]

    assert isinstance(whole.message.parsed, SetLamp)
    assert (whole.finish_reason, whole.message.parsed) == ("stop", streamed.message.parsed)


def test_each_of_several_choices_fits_the_schema(client):
    options = OPTIONS | {"n": 3, "temperature": 1, "seed": 0}
    choices = client.chat.completions.parse(messages=HELLO, response_format=SetLamp, **options).choices

    assert [type(choice.message.parsed) for choice in choices] == [SetLamp] * 3


def test_a_stream_splits_no_character(client):
    response_format = schema_format({"const": Room.KITCHEN.value})
    stream = client.chat.completions.create(messages=HELLO, response_format=response_format, stream=True, **OPTIONS)

    assert json.loads("".join(chunk.choices[0].delta.content or "" for chunk in stream)) == Room.KITCHEN.value


def test_a_record_that_is_cut_off_says_so(client):
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(messages=HELLO, response_format=SetLamp, **OPTIONS | {"max_tokens": 3})


def test_json_object_starts_an_object(client):
    options = OPTIONS | {"max_tokens": 12, "response_format": {"type": "json_object"}}
    answer = client.chat.completions.create(messages=HELLO, **options).choices[0].message.content

    assert answer.lstrip().startswith("{")


def test_a_named_choice_gives_one_call_of_that_tool(client):
    named = {"type": "function", "function": {"name": "GetWeather"}}
    choice = client.chat.completions.parse(messages=HELLO, tools=TOOLS, tool_choice=named, **OPTIONS).choices[0]

    [call] = choice.message.tool_calls
    assert isinstance(call.function.parsed_arguments, GetWeather)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)


def test_the_client_puts_streamed_calls_together(client):
    # The miniature may go on calling to the limit, where the client would raise for a strict tool.
    tools = [{"type": "function", "function": {**tool["function"], "strict": False}} for tool in TOOLS]
    options = OPTIONS | {"messages": HELLO, "tools": tools, "tool_choice": "required", "max_tokens": 120}

    def calls(message):
        assert len({call.id for call in message.tool_calls}) == len(message.tool_calls) > 0
        return [(call.function.name, call.function.arguments) for call in message.tool_calls]

    with client.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot.choices[0].message

    assert calls(streamed) == calls(client.chat.completions.create(**options).choices[0].message)


def test_a_tools_result_reaches_the_model_whatever_its_id(client):
    messages = [*HELLO, client.chat.completions.parse(messages=HELLO, **ONE_CALL, **OPTIONS).choices[0].message]

    def go_on(result, call_id):
        messages[1].tool_calls[0].id = call_id
        history = [*messages, {"role": "tool", "tool_call_id": call_id, "content": result}]
        return client.chat.completions.create(messages=history, tools=TOOLS, **OPTIONS | {"max_tokens": 4}).usage

    own_id = messages[1].tool_calls[0].id
    assert go_on("rain " * 20, own_id).prompt_tokens >= go_on("", own_id).prompt_tokens + 20
    assert go_on("rain", "toolu_01A09q90qw90lq917835lq9").completion_tokens == 4


def test_a_whole_round_trip_on_the_demo_model(demo_client):
    messages, tools = user("What is the weather in Oslo?"), [TOOLS[1]]
    asked = demo_client.chat.completions.parse(messages=messages, **ONE_CALL | {"tools": tools}, **OPTIONS)
    [call] = asked.choices[0].message.tool_calls
    weather = {"Oslo": "The weather in Oslo is heavy snow.", "Lima": "Sunny."}[call.function.parsed_arguments.city]

    messages += [asked.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": weather}]
    options = OPTIONS | {"max_tokens": 20, "tool_choice": "none"}
    answer = demo_client.chat.completions.create(messages=messages, tools=tools, **options)

    assert "snow" in answer.choices[0].message.content.lower()
