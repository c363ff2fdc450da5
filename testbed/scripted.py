"""Real checkpoints whose weights are set by hand, so that they think, or call a tool and then answer, every time.

Their layers add nothing, so each token depends on the one before alone. Off its script, as where a grammar forbids the
next token, such a model closes whatever is open.
"""

import hashlib
import json
import shutil
from itertools import pairwise

from testbed import models

THOUGHT, ANSWER = "Let me see", "It snows."
REASONING_PROMPT = "Draft first: [THINK]Your thoughts go here.[/THINK]Then answer."
_CONTROL = {11: {32: "[ARGS]", 33: "[CALL_ID]"}, 13: {32: "[ARGS]", 33: "[CALL_ID]", 34: "[THINK]", 35: "[/THINK]"}}


def tekken(version):
    """Mistral Small 3.1's vocabulary, with a later version's control tokens in their real places."""
    from mistral_common.tokens.tokenizers.tekken import Tekkenizer

    content = models.tekken()
    if version == 7:
        return content
    names = dict(enumerate(token["token_str"].value for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS))
    names |= _CONTROL[version]
    content["special_tokens"] = [
        {"rank": rank, "token_str": names.get(rank, f"<SPECIAL_{rank}>"), "is_control": True} for rank in range(40)
    ]
    content["config"]["version"] = f"v{version}"
    content["image"] = content.pop("multimodal")
    return content


def reasoner():
    """Like Magistral: it thinks THOUGHT, and answers ANSWER."""
    return _scripted("reasoner", 13, [["[/INST]", "[THINK]", THOUGHT, "[/THINK]", ANSWER]], REASONING_PROMPT)


def caller(version=7):
    """It meets a question with one call, to any tool, and that call's result with ANSWER."""
    return _scripted(f"caller-v{version}", version, [["[/INST]", "[TOOL_CALLS]"], ["[/TOOL_RESULTS]", ANSWER]])


def user_of(tool, arguments):
    """Like `caller`, but with this very call, where a token may come twice only if the grammar decides the next."""
    call = ["[/INST]", "[TOOL_CALLS]", tool, "[ARGS]", json.dumps(arguments)]
    name = hashlib.sha256(str(call).encode()).hexdigest()[:8]
    return _scripted(f"user-of-{name}", 11, [call, ["[/TOOL_RESULTS]", ANSWER]])


def _scripted(name, version, scripts, system_prompt=None):
    def build(folder):
        from mistral_common.tokens.tokenizers.tekken import Tekkenizer

        shutil.copytree(models.miniature(), folder, dirs_exist_ok=True)
        (folder / "tekken.json").write_text(json.dumps(tekken(version)))
        if system_prompt:
            (folder / "SYSTEM_PROMPT.txt").write_text(system_prompt)
        tokenizer = Tekkenizer.from_file(folder / "tekken.json")

        def ids(*pieces):
            def encode(piece):
                is_control = piece.startswith("[")
                return [tokenizer.get_special_token(piece)] if is_control else tokenizer.encode(piece, False, False)

            return [token_id for piece in pieces for token_id in encode(piece)]

        steps = [step for script in scripts for step in pairwise(ids(*script))]
        _set_weights(folder, steps, closers=[tokenizer.eos_id, *ids('"', "]", "}")])

    return models.built(f"scripted-{name}", build)


def _set_weights(folder, steps, closers):
    """Dimension 0 of the stream is always on, and each other one stands for a token of the script."""
    from safetensors.torch import load_file, save_file

    for path in folder.glob("*.safetensors"):
        tensors = {key: tensor.clone() for key, tensor in load_file(path).items()}
        for key, tensor in tensors.items():
            if key.startswith("language_model"):
                tensor.fill_(1 if "norm" in key else 0)
            if "embed_tokens" in key:
                tensor[:, 0] = 1
                for dimension, (before, _) in enumerate(steps, start=1):
                    tensor[before, dimension] = 1
            if "lm_head" in key:
                tensor[closers, 0] = 4
                tensor[closers[0], 0] = 7
                for dimension, (_, after) in enumerate(steps, start=1):
                    tensor[after, dimension] = 12
        save_file(tensors, path, metadata={"format": "pt"})
