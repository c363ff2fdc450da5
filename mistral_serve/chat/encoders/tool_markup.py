"""Mistral's markup for tools, in the prompt of a fine-tune that has Mistral's tokens and template but no tekken.json.

Its template still writes the turns, since it may hold a system prompt or wording that the model was tuned with. But
many templates know no tools, so those are written here, as mistral-common writes them.
"""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from mistral_serve.chat.encoders.tokenizer import Tokenizer
from mistral_serve.chat.turns import PastCall, Turn


def find_tekken_version(tokenizer: Tokenizer, template: str, dialogue: str, decoder_type: str | None) -> str | None:
    """`dialogue` is what the template makes of a system turn, a question and its answer."""

    def has(*names: str) -> bool:
        return all(tokenizer.token_id(name) is not None for name in names)

    # Mistral's tokens alone prove nothing: ChatML is often tuned onto them, and before v7 there was no system turn.
    in_format = re.search(r"(?s)\[/SYSTEM_PROMPT].*\[INST].*\[/INST].*\S</s>\Z", dialogue)
    if not (tokenizer.is_tekken and in_format and has("[SYSTEM_PROMPT]", "[TOOL_CONTENT]")):
        return None
    if not has("[ARGS]", "[CALL_ID]"):
        return "v7"
    # v11 and v13 can have the very same tokens. Only v11 writes a call's id.
    if "[ARGS]" in template:
        return "v11" if "[CALL_ID]" in template else "v13"
    return "v13" if has("[THINK]") or decoder_type == "ministral3" else "v11"


@dataclass(frozen=True)
class ToolMarkup:
    version: str
    escape: Callable[[str], str]

    def in_turns(self, turns: list[Turn]) -> list[Turn]:
        """Calls, their results and what the assistant says next become one text, which any template can write.

        The turns' texts are escaped already.
        """
        folded: list[Turn] = []
        for is_exchange, run in groupby(turns, lambda turn: turn.role in ("assistant", "tool")):
            group = list(run)
            folded += [Turn("assistant", [self._exchange(group)])] if is_exchange else group
        return folded

    def in_prompt(self, prompt: str, tools: list[dict[str, Any]]) -> str:
        prompt = prompt.replace("[/TOOL_RESULTS]</s>", "[/TOOL_RESULTS]")  # a result does not end the assistant's turn
        if not tools:
            return prompt
        listing = self._json([{"type": "function", "function": tool} for tool in tools])
        place = prompt.find("[INST]") if self.version == "v13" else prompt.rfind("[INST]")
        return f"{prompt[:place]}[AVAILABLE_TOOLS]{listing}[/AVAILABLE_TOOLS]{prompt[place:]}"

    def _exchange(self, turns: list[Turn]) -> str:
        texts: list[str] = []
        calls: list[PastCall] = []
        for role, run in groupby(turns, lambda turn: turn.role):
            if role == "tool":
                texts.append(self._results(list(run), calls))
            else:
                [turn] = run
                calls = turn.calls
                texts.append(f"{turn.text.rstrip(' ')}{self._calls(calls)}</s>" if calls else turn.text)
        return "".join(texts)

    def _calls(self, calls: list[PastCall]) -> str:
        if self.version == "v7":
            array = [{"name": call.name, "arguments": call.arguments, "id": call.id} for call in calls]
            return f"[TOOL_CALLS]{self._json(array)}"
        text = ""
        for call in calls:
            own_id = f"[CALL_ID]{call.id}" if self.version == "v11" else ""
            text += f"[TOOL_CALLS]{self.escape(call.name)}{own_id}[ARGS]{self._json(call.arguments)}"
        return text

    def _results(self, results: list[Turn], calls: list[PastCall]) -> str:
        if self.version != "v7":
            places = {call.id: place for place, call in enumerate(calls)}
            results.sort(key=lambda result: places.get(result.calls[0].id, len(calls)))
        if self.version == "v13":
            return "".join(f"[TOOL_RESULTS]{result.text}[/TOOL_RESULTS]" for result in results)
        return "".join(f"[TOOL_RESULTS]{each.calls[0].id}[TOOL_CONTENT]{each.text}[/TOOL_RESULTS]" for each in results)

    def _json(self, value: Any) -> str:
        return self.escape(json.dumps(value, ensure_ascii=False))
