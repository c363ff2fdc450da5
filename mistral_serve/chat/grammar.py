"""What a reply may be, as a grammar for llguidance: free text, JSON that fits a schema, or tool calls."""

import json

from mistral_serve.chat.json_schema import enforceable
from mistral_serve.chat.tools import BEFORE_ARGUMENTS, BEFORE_NAME, callable_tools
from mistral_serve.schemas import ChatRequest
from mistral_serve.tokens import Grammar


def reply_grammar(request: ChatRequest, marker: int | str, leading_space: bool, max_json_depth: int) -> Grammar | None:
    """`marker` opens tool calls. None means that the reply is free."""
    tools, schema = callable_tools(request), request.json_schema
    # With `tool_choice: none` Mistral's prompt still lists the tools, so the marker has to be kept out.
    if schema is None and not tools and not (request.tools and isinstance(marker, int)):
        return None

    space = '" "? ' if leading_space else ""
    rules, replies = [], []
    if schema is not None:
        rules.append(f"answer: %json {enforceable(schema, 'json_schema', max_json_depth)}")
    if tools:
        for index, tool in tools.items():
            arguments = enforceable(tool.parameters, f"tools[{index}].parameters", max_json_depth, arguments=True)
            rules.append(f"call_{index}: {json.dumps(BEFORE_NAME + tool.name + BEFORE_ARGUMENTS)} arguments_{index}")
            rules.append(f"arguments_{index}: %json {arguments}")
        # Mistral's models are trained on calls that end with an id.
        call_id = '/, "id": "[a-zA-Z0-9]{9}"/? ' if isinstance(marker, int) else ""
        rules.append(f'call: ({" | ".join(f"call_{index}" for index in tools)}) {call_id}"}}"')
        several = request.parallel_tool_calls and isinstance(request.tool_choice, str)
        more = '(", " call)* ' if several else ""
        opening = f"<[{marker}]>" if isinstance(marker, int) else space + json.dumps(marker)
        rules.append(f'calls: {opening} "[" call {more}"]"')
        replies.append("calls")

    if request.tool_choice in ("auto", "none"):
        if schema is not None:
            replies.append(f"{space}answer")
        elif isinstance(marker, int):
            rules.append("TEXT: /(?s:.*)/")
            replies.append("TEXT calls?" if tools else "TEXT")
        else:
            rules.append(f"TEXT: /(?s:.*)/ & ~({space}{json.dumps(marker)} /(?s:.*)/)")
            replies.append("TEXT")
    return Grammar("\n".join([f"start: {' | '.join(replies)}", *rules]), "tools" if schema is None else "json_schema")
