"""The text decoder's forward pass, as a function of tensors. It never reads a value back from the device."""

from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from mistral_serve.kernels import Kernels, Projection
from mistral_serve.model.batch import Batch
from mistral_serve.model.calibration import held_projections
from mistral_serve.model.rope import Rope
from mistral_serve.model.weights import Weights
from mistral_serve.runtime import hardware
from mistral_serve.schemas.paging import BLOCK_SIZE


class Layer:
    def __init__(self, weights: Weights, index: int, projections: Iterator[Projection]) -> None:
        self.attention_norm = weights.norm(f"layers.{index}.input_layernorm")
        self.mlp_norm = weights.norm(f"layers.{index}.post_attention_layernorm")
        self.qkv, self.out, self.gate_up, self.down = islice(projections, 4)


class Decoder:
    def __init__(self, weights: Weights, kernels: Kernels) -> None:
        self.config, self.device, self.dtype, self.kernels = weights.config, weights.device, weights.dtype, kernels
        projections = (kernels.project(weights.stacked(parts)) for parts in held_projections(weights))
        self.layers = [Layer(weights, index, projections) for index in range(self.config.layers)]
        projections.close()  # which lets go of the last matrix's file
        self.norm = weights.norm("norm")
        self.embeddings, self.head = kernels.tables(*weights.embeddings_and_head())
        self.rope = Rope(self.config, self.device, self.dtype)

    def new_cache(self, blocks: int) -> list[Tensor]:
        """For each layer [blocks, BLOCK_SIZE, 2 * kv_heads, dim]: each token's keys, then its values."""
        shape = (blocks, BLOCK_SIZE, 2 * self.config.kv_heads, self.config.head_dim)
        dtype = self.kernels.cache_dtype or self.dtype
        if self.device.type == "cpu":  # filled, so that too little memory shows now and not under load
            return [hardware.empty_on_host(shape, dtype).zero_() for _ in self.layers]
        return [torch.zeros(shape, dtype=dtype, device=self.device) for _ in self.layers]

    def forward(self, batch: Batch, cache: list[Tensor]) -> Tensor:
        """Write the batch's keys and values to the cache, and return logits [outputs, vocabulary]."""
        kernels, eps, is_prompt = self.kernels, self.config.norm_eps, batch.is_prompt
        cos, sin = self.rope.rotation(batch.positions)
        query_scales = self.rope.query_scales(batch.positions)

        # Each block's update is added to the stream by the norm that follows it.
        update = self._embed(batch)  # [tokens, width]
        stream = torch.zeros_like(update)
        for layer, layer_cache in zip(self.layers, cache, strict=True):
            stream, normed = kernels.add_norm(stream, update, layer.attention_norm, eps)
            qkv = layer.qkv(normed, is_prompt)
            queries = kernels.rope_and_store(qkv, cos, sin, batch.slots, layer_cache, query_scales)
            attended = _attend(batch, queries, layer_cache).flatten(1)
            if layer is self.layers[-1] and batch.outputs is not None:
                # The cache now has all that later tokens need, so only those that want logits go on.
                if not len(batch.outputs):
                    return stream.new_empty(0, self.config.vocabulary_size)
                stream, attended = stream.index_select(0, batch.outputs), attended.index_select(0, batch.outputs)

            update = layer.out(attended.contiguous(), is_prompt)
            stream, normed = kernels.add_norm(stream, update, layer.mlp_norm, eps)
            update = layer.down(kernels.swiglu(layer.gate_up(normed, is_prompt)), is_prompt)

        _, normed = kernels.add_norm(stream, update, self.norm, eps)
        return self.head(normed)

    def _embed(self, batch: Batch) -> Tensor:
        embedded = self.embeddings(batch.token_ids).to(self.dtype)
        for tokens, embeddings in batch.images:
            embedded.index_copy_(0, tokens, embeddings)
        return embedded


def _attend(batch: Batch, queries: Tensor, cache: Tensor) -> Tensor:
    sizes, attends = zip(*batch.segments, strict=True)
    if len(attends) == 1:  # as in every decode step, which is spared the copy
        return attends[0](queries, cache)
    return torch.cat([attend(part, cache) for attend, part in zip(attends, queries.split(sizes), strict=True)])
