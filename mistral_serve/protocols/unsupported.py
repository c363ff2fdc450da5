"""Options of other servers that would change the answer and are not built. Ignoring one would mislead its caller."""

from collections.abc import Mapping
from typing import Any

from mistral_serve.errors import InvalidRequest

Neutral = Mapping[str, tuple[Any, ...]]  # for each option, the values at which it changes nothing

# How the clients of other servers say `think: false`.
THINKING_OFF: Neutral = {
    "chat_template_kwargs": ({"enable_thinking": False}, {"thinking": False}),
    "reasoning": ({"effort": "none"}, {"enabled": False}),
    "reasoning_effort": ("none",),
    "thinking": ({"type": "disabled"},),
}

# Those of OpenAI, Mistral, vLLM, SGLang, llama.cpp and TGI. Clients often send neutral values, and null or empty ones.
UNSUPPORTED: Neutral = {
    "add_generation_prompt": (True,),
    "add_special_tokens": (False,),
    "allowed_token_ids": (),
    "audio": (),
    "bad_words": (),
    "best_of": (1,),
    "chat_template": (),
    "chat_template_kwargs": (*THINKING_OFF["chat_template_kwargs"], {"enable_thinking": True}, {"thinking": True}),
    "documents": (),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "ebnf": (),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": (),
    "grammar": (),
    "guardrails": (),
    "guided_choice": (),
    "guided_grammar": (),
    "guided_json": (),
    "guided_regex": (),
    "include_reasoning": (True,),
    "include_stop_str_in_output": (False,),
    "length_penalty": (1,),
    "logits_processors": (),
    "lora": (),
    "max_new_tokens": (),
    "max_output_tokens": (),
    "min_new_tokens": (0,),
    "min_tokens": (0,),
    "mirostat": (0,),
    "mm_processor_kwargs": (),
    "modalities": (["text"],),
    "moderation": (),
    "n_predict": (-1,),
    "n_probs": (0,),
    "no_repeat_ngram_size": (0,),
    "num_beams": (1,),
    "prompt_logprobs": (False,),
    "prompt_mode": (),
    "reasoning": (*THINKING_OFF["reasoning"], {"enabled": True}),
    "reasoning_effort": THINKING_OFF["reasoning_effort"],
    "regex": (),
    "repeat_penalty": (1,),
    "return_token_ids": (False,),
    "safe_prompt": (False,),
    "skip_special_tokens": (True,),
    "stop_regex": (),
    "stop_token_ids": (),
    "structural_tag": (),
    "structured_outputs": (),
    "system": (),
    "tfs_z": (1,),
    "thinking": (*THINKING_OFF["thinking"], {"type": "enabled"}),
    "thinking_token_budget": (),
    "top_a": (0,),
    "top_n_sigma": (-1, 0),
    "top_prompt_logprobs": (0,),
    "truncate_prompt_tokens": (),
    "typical_p": (1,),
    "use_beam_search": (False,),
    "web_search_options": (),
    "xtc_probability": (0,),
}

_HISTORY = "nothing is stored here, so send the whole conversation in `input`"
_THINKING = "a reasoning model thinks unless `reasoning_effort` is none"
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
