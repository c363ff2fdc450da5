"""The formats that the server speaks. Their routes are tried in this order."""

from mistral_serve.protocols import chat, completions, messages, model_cards, responses, tables, tensors, tokenize
from mistral_serve.protocols.base import WireFormat

FORMATS: list[type[WireFormat]] = [
    model_cards.Models,
    model_cards.Model,
    chat.Chat,
    responses.Responses,
    responses.Compact,
    messages.Messages,
    messages.CountTokens,
    completions.Completions,
    tokenize.Tokenize,
    tensors.Tensors,
    tables.Table,
]
