"""A transformers tokenizer, taught two things: the bytes of each token, and that what a person types is text."""

import re
import secrets
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from mistral_serve.chat.encoders.files import TEKKEN_FILE, find_stop_ids
from mistral_serve.errors import SetupError
from mistral_serve.schemas.tokens import Vocabulary

_TEKKEN_CONTROL_TOKENS = 1000
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_PIECES = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def load_tokenizer(folder: Path) -> Any:
    from transformers import AutoTokenizer
    from transformers.integrations.mistral import convert_tekken_tokenizer

    tekken = next(folder.glob(f"*{TEKKEN_FILE}"), None)
    try:
        if tekken and not (folder / "tokenizer.json").is_file():
            return convert_tekken_tokenizer(str(tekken), chat_template="")
        return AutoTokenizer.from_pretrained(folder, trust_remote_code=False, fix_mistral_regex=True)
    except Exception as error:  # each format fails in its own way, and tokenizers raises a bare Exception
        raise SetupError(f"model: the tokenizer in {folder} cannot be loaded: {error!s:.300}") from error


class Tokenizer:
    """Encodes a rendered template, in which only the template's own control tokens count as such.

    `escape` puts a random word inside anything that could start a control token. The library looks for control tokens
    first, and so misses those; then a normalizer takes the word out, and the text is tokenized as it was typed.
    """

    def __init__(self, pretrained: Any, template: str, folder: Path) -> None:
        self._backend = backend = pretrained.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        stops = find_stop_ids(folder, pretrained.eos_token_id)
        # SentencePiece writes a space as ▁, and puts one before the text.
        decoder_as_json = backend.decoder.__getstate__() if backend.decoder else b""
        self.sentencepiece = b"ByteLevel" not in decoder_as_json
        self.is_tekken = not self.sentencepiece and self.token_id("[TOOL_CALLS]") == 9
        if self.is_tekken:
            # Mistral published tokenizer.json with another model's way to split words, and fine-tunes inherit it.
            # transformers mends that only where its own version 4 saved the config.
            split = pre_tokenizers.Split(Regex(_TEKKEN_PIECES), "isolated")
            to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
            backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_letters])
        # Some fine-tunes unmark [TOOL_CALLS] or [THINK], so that other servers' parsers get to see them.
        reserved = range(_TEKKEN_CONTROL_TOKENS if self.is_tekken else 0)
        mistrals = {id_ for id_, token in added.items() if id_ in reserved and token.content.startswith("[")}
        control_ids = frozenset(id_ for id_, token in added.items() if token.special or id_ in stops or id_ in mistrals)
        # Some checkpoints forget to mark their template's tokens as special.
        in_template = {
            id_ for id_, token in added.items() if token.content.strip() and token.content.strip() in template
        }
        guarded = [token for id_, token in added.items() if id_ in control_ids or id_ in in_template]
        word = secrets.token_hex(8)
        self._escapes = {ord(token.content[0]): token.content[0] + word for token in guarded}
        own_steps = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Replace(word, ""), *own_steps])
        backend.add_special_tokens(
            [
                AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, normalized=False, special=True)
                for token in guarded
                if token.normalized  # it would be looked for after the word is gone
            ]
        )
        backend.no_truncation()
        backend.no_padding()

        pieces = {id_: piece for piece, id_ in backend.get_vocab(with_added_tokens=False).items()}
        to_bytes = _sentencepiece_bytes if self.sentencepiece else _byte_level_bytes
        tokens = [
            added[id_].content.encode() if id_ in added else to_bytes(pieces.get(id_, ""))
            for id_ in range(max([*pieces, *added]) + 1)
        ]
        self.vocabulary = Vocabulary(tokens, control_ids, stops, self._encode_fragment)

    def escape(self, text: str) -> str:
        return text.translate(self._escapes)

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch call is the one that lets other threads run meanwhile.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def token_id(self, name: str) -> int | None:
        return self._backend.token_to_id(name)

    def _encode_fragment(self, text: str) -> list[int]:
        # It is from the middle of a reply, so the space that would go before it is given to a throwaway character.
        lead = "\x02" if self.sentencepiece else ""
        return self.encode(lead + self.escape(text))[len(self.encode(lead)) :]


def _sentencepiece_bytes(piece: str) -> bytes:
    if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace("▁", " ").encode()


# A byte-level vocabulary writes each printable byte as itself, and the others, in order, as characters from 256 up.
_UNPRINTABLE = [*range(33), *range(127, 161), 173]
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


def _byte_level_bytes(piece: str) -> bytes:
    return piece.translate(_TO_LATIN_1).encode("latin-1", "replace")
