"""Why does a chat model talk nonsense? The causes that its tokenizer and config can show, with no weights."""

from mistral_serve.chat.encoder import load_encoder
from mistral_serve.checkpoint import Checkpoint


def require_fit_for_chat(checkpoint: Checkpoint) -> None:
    load_encoder(checkpoint.folder)
