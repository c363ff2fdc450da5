"""llama.cpp on the tenth, through its C interface. It is no dependency: pip install llama-cpp-python gguf"""

import ctypes
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import tenth
from mistral_serve.checkpoint.files import StoredTensors
from mistral_serve.schemas.model_config import name_of
from testbed import engines, models

QUANTIZATIONS = ("Q4_0", "Q4_K_M")
_NAMES = {
    "embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output",
    "input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
    "q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output",
    "gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down",
}  # fmt: skip


def gguf_file(quantization: str) -> Path:
    return models.built("tenth-gguf", _quantize) / f"{quantization}.gguf"


def saved_context(streams: int, tokens: int) -> Path:
    """One stream's cache after so many tokens. It fits either quantization, and each of so many streams."""

    def compute(folder: Path) -> None:
        llama = Llama(QUANTIZATIONS[0], 1, streams, streams * (tokens + 48))
        llama.start([engines.random_ids(tokens, vocabulary=tenth.VOCABULARY)])
        (folder / "state").write_bytes(llama.state())

    return models.built(f"tenth-context-{streams}-{tokens}", compute) / "state"


def _quantize(folder: Path) -> None:
    llama = library()
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source = Path(scratch) / "float16.gguf"
        _write_float16(source)
        for name in QUANTIZATIONS:
            options = llama.llama_model_quantize_default_params()
            options.ftype = getattr(llama, f"LLAMA_FTYPE_MOSTLY_{name}")
            if llama.llama_model_quantize(bytes(source), bytes(folder / f"{name}.gguf"), ctypes.byref(options)):
                raise RuntimeError(f"llama.cpp could not write {name}")


def _write_float16(path: Path) -> None:
    """The text decoder alone. It has no tokenizer, since it is given token ids."""
    import gguf

    text, writer = tenth.TEXT, gguf.GGUFWriter(path, "llama", use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(text["vocab_size"])
    writer.add_context_length(text["max_position_embeddings"])
    writer.add_block_count(text["num_hidden_layers"])
    writer.add_embedding_length(text["hidden_size"])
    writer.add_feed_forward_length(text["intermediate_size"])
    writer.add_head_count(text["num_attention_heads"])
    writer.add_head_count_kv(text["num_key_value_heads"])
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(text["head_dim"])
    writer.add_rope_freq_base(text["rope_theta"])
    writer.add_layer_norm_rms_eps(text["rms_norm_eps"])
    for key, tensor in StoredTensors(tenth.original()).items():
        steps = name_of(key).split(".")
        if steps[0] == "layers" or steps[0] in _NAMES:
            layer = f"blk.{steps[1]}." if steps[0] == "layers" else ""
            values = tensor.half() if tensor.ndim > 1 else tensor.float()
            writer.add_tensor(f"{layer}{_NAMES[steps[-2]]}.weight", values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def library() -> Any:
    import llama_cpp
    from llama_cpp._logger import set_verbose

    set_verbose(False)
    llama_cpp.llama_backend_init()
    return llama_cpp


class Llama:
    """On its defaults, but for the threads, the size of the cache, and reading the file in place of mapping it."""

    def __init__(self, quantization: str, threads: int, streams: int, cache_tokens: int) -> None:
        self._llama = llama = library()
        options = llama.llama_model_default_params()
        options.load_mode = llama.LLAMA_LOAD_MODE_NONE  # mapped, the weights that it repacks would be counted twice
        model = llama.llama_model_load_from_file(bytes(gguf_file(quantization)), options)
        context = llama.llama_context_default_params()
        context.n_ctx, context.n_seq_max = cache_tokens, streams
        context.n_threads = context.n_threads_batch = threads
        self._context = llama.llama_init_from_model(model, context)
        self._batch = llama.llama_batch_init(context.n_batch, 0, 1)
        self._sequences: list[list[int]] = []

    def start(self, prompts: list[list[int]]) -> None:
        self._llama.llama_memory_clear(self._llama.llama_get_memory(self._context), True)
        self._sequences = [list(prompt) for prompt in prompts]
        self._extend([0] * len(prompts))

    def resume(self, streams: int, context: int) -> None:
        state = saved_context(streams, context).read_bytes()
        buffer = (ctypes.c_uint8 * len(state)).from_buffer_copy(state)
        for number in range(streams):
            if not self._llama.llama_state_seq_set_data(self._context, buffer, len(state), number):
                raise RuntimeError("llama.cpp did not take the saved cache")
        self._sequences = [engines.random_ids(context + 1, seed, tenth.VOCABULARY) for seed in range(streams)]

    def state(self) -> bytes:
        buffer = (ctypes.c_uint8 * self._llama.llama_state_seq_get_size(self._context, 0))()
        self._llama.llama_state_seq_get_data(self._context, buffer, len(buffer), 0)
        return bytes(buffer)

    def step(self) -> None:
        self._extend([len(sequence) - 1 for sequence in self._sequences])

    def _extend(self, starts: list[int]) -> None:
        """Compute each sequence from its start on, and add its best next token."""
        batch, row, last_rows = self._batch, 0, []
        for number, (sequence, start) in enumerate(zip(self._sequences, starts, strict=True)):
            for position in range(start, len(sequence)):
                batch.token[row], batch.pos[row] = sequence[position], position
                batch.n_seq_id[row], batch.seq_id[row][0] = 1, number
                batch.logits[row] = position == len(sequence) - 1
                row += 1
            last_rows.append(row - 1)
        batch.n_tokens = row
        if self._llama.llama_decode(self._context, batch):
            raise RuntimeError("llama_decode failed")
        for sequence, row in zip(self._sequences, last_rows, strict=True):
            logits = np.ctypeslib.as_array(self._llama.llama_get_logits_ith(self._context, row), (tenth.VOCABULARY,))
            sequence.append(int(logits.argmax()))
