"""What `chat` hands to `engine`. The two share these types and nothing else."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import numpy as np


@dataclass(frozen=True, eq=False)
class PromptImage:
    # Decodes the file to float32 [3, height, width], normalized for the vision tower. That is up to 28 MB, so the
    # engine calls it, outside its own thread, only for the few pictures that are about to run.
    load_pixels: Callable[[], "np.ndarray"]
    positions: list[int]  # rising indices of the prompt tokens whose embeddings its features replace
    digest: bytes  # of the picture's content: pictures of one size have the same token ids


@dataclass(frozen=True, eq=False)
class Prompt:
    token_ids: list[int]
    images: tuple[PromptImage, ...] = ()
    root_key: bytes = bytes(32)  # what the names of its cached blocks start from

    def salted(self, salt: str) -> "Prompt":
        """It shares no cached block or picture with a prompt of another salt, so neither can tell of the other."""
        root = hashlib.sha256(salt.encode()).digest()
        images = [replace(image, digest=hashlib.sha256(root + image.digest).digest()) for image in self.images]
        return Prompt(self.token_ids, tuple(images), root)


@dataclass(frozen=True, eq=False)
class Vocabulary:
    tokens: Sequence[bytes]  # by id; a control token has its name, such as b"</s>"
    control_ids: frozenset[int]  # never part of a reply's text
    stop_ids: frozenset[int]
    encode: Callable[[str], list[int]]  # plain text to ids, with no control tokens

    def bytes_of(self, token_id: int) -> bytes:
        return self.tokens[token_id] if token_id < len(self.tokens) else b""  # a model's head may have spare rows


@dataclass(frozen=True)
class Grammar:
    text: str  # as llguidance reads it
    field: str  # the request's field to blame if it cannot be enforced
    openers: tuple[bytes, ...] = ()  # the typed markers after which JSON may start, as it may after a control token
    fallback: "Callable[[], Grammar] | None" = None  # a simpler grammar, to go on with if this one fails
