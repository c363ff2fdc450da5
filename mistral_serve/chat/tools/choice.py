"""What `tool_choice` means, in any format."""

from mistral_serve.errors import InvalidRequest
from mistral_serve.schemas import AllowedTools, ChatRequest, Tool


def callable_tools(request: ChatRequest) -> dict[int, Tool]:
    """The tools that the model may call, by their index in the request."""
    indices: dict[str, int] = {}
    for index, tool in enumerate(request.tools):
        if tool.name in indices:
            raise InvalidRequest(("tools", index, "name"), f"two tools are named {tool.name!r}")
        indices[tool.name] = index

    choice = request.tool_choice
    if isinstance(choice, str):
        chosen = [] if choice == "none" else request.tools
    else:
        chosen = choice.tools if isinstance(choice, AllowedTools) else [choice]
    for tool in chosen:
        if tool.name not in indices:
            raise InvalidRequest("tool_choice", f"`tools` has no function named {tool.name!r}")
    if must_call(request) and not chosen:
        raise InvalidRequest("tool_choice", "`required` needs at least one function in `tools`")
    return {index: request.tools[index] for index in sorted(indices[tool.name] for tool in chosen)}


def must_call(request: ChatRequest) -> bool:
    choice = request.tool_choice
    mode = choice.mode if isinstance(choice, AllowedTools) else choice
    return mode not in ("auto", "none")
