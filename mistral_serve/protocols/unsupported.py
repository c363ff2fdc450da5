"""Options of other servers that would change the answer and are not built. Ignoring one would mislead its caller."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

from mistral_serve.errors import InvalidRequest

Neutral = Mapping[str, tuple[Any, ...]]  # for each option, the values at which it changes nothing

# How the clients of other servers say `think: false`.
THINKING_OFF: Neutral = {
    "chat_template_kwargs": ({"enable_thinking": False}, {"thinking": False}),
    "reasoning": ({"effort": "none"}, {"enabled": False}),
    "reasoning_effort": ("none",),
    "thinking": ({"type": "disabled"},),
}

# Any of these asks for thinking. Mistral's models have one way to think, so the levels are alike.
Effort = Literal["minimal", "low", "medium", "high", "xhigh", "max"]
THINKING_ON: Neutral = {
    "reasoning": tuple({"effort": effort} for effort in get_args(Effort)),
    "reasoning_effort": get_args(Effort),
}

# Those of OpenAI, Mistral, vLLM, SGLang, llama.cpp and TGI. Clients often send neutral values, and null or empty ones.
_NEVER_NEUTRAL = (
    "allowed_token_ids", "audio", "bad_words", "chat_template", "documents", "ebnf", "functions", "grammar",
    "guardrails", "guided_choice", "guided_grammar", "guided_json", "guided_regex", "logits_processors", "lora",
    "max_new_tokens", "max_output_tokens", "mm_processor_kwargs", "moderation", "prompt_mode", "regex", "stop_regex",
    "stop_token_ids", "structural_tag", "structured_outputs", "system", "thinking_token_budget",
    "truncate_prompt_tokens", "web_search_options",
)  # fmt: skip
_NEUTRAL_AT_0 = (  # or false
    "add_special_tokens", "dry_multiplier", "dynatemp_range", "echo", "include_stop_str_in_output", "min_new_tokens",
    "min_tokens", "mirostat", "n_probs", "no_repeat_ngram_size", "prompt_logprobs", "return_token_ids", "safe_prompt",
    "top_a", "top_prompt_logprobs", "use_beam_search", "xtc_probability",
)  # fmt: skip
_NEUTRAL_AT_1 = (  # or true
    "add_generation_prompt", "best_of", "include_reasoning", "length_penalty", "num_beams", "repeat_penalty",
    "skip_special_tokens", "tfs_z", "typical_p",
)  # fmt: skip
UNSUPPORTED: Neutral = {
    **dict.fromkeys(_NEVER_NEUTRAL, ()),
    **dict.fromkeys(_NEUTRAL_AT_0, (0,)),
    **dict.fromkeys(_NEUTRAL_AT_1, (1,)),
    "chat_template_kwargs": (*THINKING_OFF["chat_template_kwargs"], {"enable_thinking": True}, {"thinking": True}),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "n_predict": (-1,),
    "reasoning": (*THINKING_OFF["reasoning"], {"enabled": True}),
    "reasoning_effort": THINKING_OFF["reasoning_effort"],
    "thinking": (*THINKING_OFF["thinking"], {"type": "enabled"}),
    "top_n_sigma": (-1, 0),
}

_HISTORY = "nothing is stored here, so send the whole conversation in `input`"
_THINKING = "in a chat, set `reasoning_effort` to none, low, medium or high"
_WAYS_OUT = {
    "add_generation_prompt": "set `continue_final_message` too",
    "chat_template_kwargs": _THINKING,
    "conversation": _HISTORY,
    "function_call": "use `tools` and `tool_choice`",
    "functions": "use `tools` and `tool_choice`",
    "guided_json": "use `response_format`",
    "max_new_tokens": "use `max_tokens`",
    "max_output_tokens": "use `max_tokens`",
    "n_predict": "use `max_tokens`",
    "previous_response_id": _HISTORY,
    "prompt_logprobs": "use /v1/completions with `echo` and `logprobs`",
    "prompt_mode": _THINKING,
    "reasoning": _THINKING,
    "reasoning_effort": _THINKING,
    "repeat_penalty": "use `repetition_penalty`",
    "system": "send a system message",
    "thinking": _THINKING,
}


def refuse_unsupported(body: Mapping[str, Any], options: Neutral) -> None:
    for name, neutral in options.items():
        if not _changes_nothing(name, body.get(name), neutral):
            raise unsupported(name, way_out=_WAYS_OUT.get(name, "leave it out"))


def unsupported(*path: str | int, way_out: str) -> InvalidRequest:
    return InvalidRequest(path, f"is not supported, and would change the answer; {way_out}", "unsupported_value")


def without(options: Neutral, *names: str) -> Neutral:
    return {name: neutral for name, neutral in options.items() if name not in names}


def _changes_nothing(name: str, value: Any, neutral: tuple[Any, ...]) -> bool:
    if name == "web_search_options" and value == {}:  # alone among them, it turns something on when empty
        return False
    if name == "prompt_logprobs" and type(value) is int:  # vLLM's 0 asks for them, though Mistral's false does not
        return False
    return value in (None, "", [], {}, *neutral)
