"""Greedy answers to the same prompts, from transformers and from the engine."""

import torch

from mistral_serve.schemas.tokens import Prompt, PromptImage
from testbed.engines import engine_for, generate, random_ids

TOKENS = 10
TEXT, LONG_TEXT = random_ids(9), random_ids(200, seed=1)
PICTURE = [1, 10, 10, 10, 13, *random_ids(2)]
PIXELS = torch.randn(1, 3, 28, 84, generator=torch.Generator().manual_seed(0))


def theirs(model, prompts):
    def answer(token_ids):
        seen = {"pixel_values": PIXELS, "image_sizes": torch.tensor([[28, 84]])} if token_ids == PICTURE else {}
        ids = torch.tensor([token_ids])
        options = {"max_new_tokens": TOKENS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
        return model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **seen, **options)[0, -TOKENS:]

    answers = [answer(token_ids).tolist() for token_ids in prompts]
    assert all(len(set(answer)) > 3 for answer in answers), "a model that repeats itself would hide mistakes"
    return answers


def ours(folder, prompts, **settings):
    image = PromptImage(PIXELS[0].numpy().copy, [1, 2, 3], b"pixels")
    prompts = [Prompt(token_ids, (image,) if token_ids == PICTURE else ()) for token_ids in prompts]
    return generate(engine_for(folder, **settings), prompts, TOKENS)
