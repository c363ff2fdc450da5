"""Every setting is a field here, a variable MISTRAL_SERVE_<NAME>, and a flag on the commands that use it."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from mistral_serve.errors import SetupError, first_mistake

DEFAULT_MODEL = "mistralai/Mistral-Small-3.1-24B-Instruct-2503"
MiB = 1 << 20


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="MISTRAL_SERVE_", env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    model: str = Field(default=DEFAULT_MODEL, min_length=1)
    """A hub id, a folder, or `demo` (a small model that can see, for machines with no GPU)."""
    revision: str | None = None
    """The hub revision. The default model has a pinned one; others default to `main`."""
    base_revision: str | None = None
    """The hub revision of a LoRA adapter's base, in place of the one that the adapter's config names."""
    hf_token: SecretStr | None = None
    """The Hugging Face token, where HF_TOKEN or a saved login does not give it."""
    quantization: Literal["nf4", "none"] = "nf4"
    """How the text decoder's weights are held."""
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = "auto"
    """The compute type. `auto` is bfloat16 where the hardware has it, else float16 on a GPU and float32 on a CPU."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """Where the model runs. `auto` takes the GPU if there is one."""
    prepared_dir: str | None = None
    """A folder, such as a shared volume, where the first start saves the quantized model for later ones."""

    kv_cache_tokens: int | None = Field(default=None, ge=16)
    """Tokens that the KV cache holds. Left out, it takes the free memory of a GPU, or at most 1 GiB on a CPU."""
    max_batch_size: int = Field(default=64, ge=1)
    """Requests that are decoded together."""
    tokens_per_step: int | None = Field(default=None, ge=1)
    """Prompt tokens in one step (4,096 on a GPU, 128 on a CPU). Fewer keeps streams smoother beside long prompts."""
    custom_kernels: bool = True
    """Use our own kernels, in Triton on a GPU and in C on a CPU. Without them, torch's and bitsandbytes' serve."""
    expand_weights: bool = True
    """On a GPU where our matmul cannot run, allow expanded copies of the 4-bit weights if memory is spare."""
    cuda_graphs: bool = True
    """Replay decode steps from CUDA graphs."""
    prefix_cache: bool = True
    """Compute a shared start of a prompt once."""
    prompt_lookup: bool = True
    """Speed up a lone greedy stream by guessing that it copies from its context."""

    allow_private_image_hosts: bool = False
    """Let image URLs lead to loopback or private addresses."""
    max_images: int = Field(default=32, ge=0)
    """Images in one request."""
    max_image_bytes: int = Field(default=32 * MiB, ge=1)
    """Bytes of one image."""
    max_total_image_bytes: int = Field(default=128 * MiB, ge=1)
    """Bytes of all of a request's images together."""
    max_image_pixels: int = Field(default=120_000_000, ge=1)
    """Pixels of one image."""
    max_pages: int = Field(default=64, ge=1)
    """Pages of all of a request's files together."""
    document_seconds: float = Field(default=30, gt=0)
    """Time to read a document, or to draw one of its pages."""
    image_fetch_seconds: float = Field(default=15, gt=0)
    """Time to fetch all of a request's images."""
    max_redirects: int = Field(default=5, ge=0)
    """Redirects that one image URL may take."""
    max_chars_per_token: int = Field(default=16, ge=1)
    """A prompt with more characters than this for each token of context is refused without being tokenized."""
    max_parts: int = Field(default=10_000, ge=1)
    """Messages and tools in one request. A message with several parts or tool calls counts once for each."""
    max_json_depth: int = Field(default=200, ge=1, le=200)
    """Nesting of JSON in a request, in string fields too."""
    max_in_flight: int = Field(default=256, ge=1)
    """Requests that are being fetched, queued or answered. With no place free, the server answers 429."""
    max_compiles: int = Field(default=2, ge=1)
    """Large schemas that are compiled at once. As many small ones may be compiled beside them."""

    api_key: SecretStr | None = None
    """The Bearer key that the server demands."""
    keys_file: str | None = Field(default=None, min_length=1)
    """The file of named keys, which `mistral-serve keys` writes. Each has its own share and its own caches."""
    behind_gateway: bool = False
    """Serve other machines with no key, because the only way in is a gateway that checks a key of its own."""
    allowed_origins: Annotated[tuple[str, ...] | None, NoDecode] = None
    """Origins whose pages may call the server from a browser, separated by commas. `*` allows any."""
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    """The least that the server logs. At `warning`, only requests that were refused or failed get a line."""
    log_format: Literal["text", "json"] = "text"
    """The form of the server's log. With `json`, each line is an object."""
    max_body_bytes: int = Field(default=64 * MiB, ge=1)
    """Bytes of an HTTP request's body."""
    max_body_values: int = Field(default=1_000_000, ge=1)
    """Commas and opening brackets in an HTTP request's body, which bound the JSON values that it unpacks to."""
    body_stall_seconds: float = Field(default=60, gt=0)
    """Time that a client may pause while it sends a request's body."""
    body_seconds: float = Field(default=120, gt=0)
    """Time that a client gets to send a request's whole body."""
    header_seconds: float = Field(default=20, gt=0)
    """Time that a client gets to send a request's first line and headers."""
    max_upload_bytes: int = Field(default=1024 * MiB, ge=1)
    """Bytes of all the bodies that are still arriving. Past it, the oldest upload gets 429."""
    drain_seconds: int = Field(default=90, ge=0)
    """Time that running requests get to finish after SIGTERM."""

    @field_validator("allowed_origins", mode="before")
    @classmethod
    def _read_origins(cls, given: Any) -> Any:
        origins = given.split(",") if isinstance(given, str) else given
        if not isinstance(origins, list | tuple):
            return given
        return tuple(_origin(text) for text in map(str, origins) if text.strip())

    @field_validator("log_level", "log_format", mode="before")
    @classmethod
    def _in_any_case(cls, given: Any) -> Any:
        return given.lower() if isinstance(given, str) else given

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Settings":
        """Like the constructor, but a bad value, given here or in a variable, raises `SetupError`."""
        try:
            return cls(**given)
        except ValidationError as error:
            raise SetupError(str(first_mistake(error))) from None


def _origin(text: str) -> str:
    """As a browser writes it in the header `Origin`, since the two are compared letter by letter."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://([\w.-]+|\[[0-9a-f:]+\])(:\d+)?", origin, re.ASCII):
        raise ValueError(f"{text.strip()!r} is no origin; give a scheme and a host, such as https://app.example.com")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


# Which settings a command needs, so that it offers only those flags.
SOURCE = ("model", "revision", "base_revision", "hf_token")
WEIGHTS = (*SOURCE, "quantization", "dtype", "device")
SERVER = (
    "api_key", "behind_gateway", "allowed_origins", "log_level", "log_format", "max_body_bytes", "max_body_values",
    "body_stall_seconds", "body_seconds", "header_seconds", "max_upload_bytes", "drain_seconds", "keys_file",
)  # fmt: skip
GENERATION = tuple(name for name in Settings.model_fields if name not in SERVER)
