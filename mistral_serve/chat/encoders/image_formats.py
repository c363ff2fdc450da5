"""How each family of model sees a picture: the tokens that stand for it, and the pixels for its vision tower.

Tokens follow from the size alone, so a prompt is measured before any picture is decoded.
"""

import math
import threading
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from mistral_serve.errors import InvalidRequest

if TYPE_CHECKING:
    import numpy as np

Size = tuple[int, int]  # width, height


class ImageFormat(ABC):
    image_id: int  # the token whose embedding a feature replaces
    longest_side: int  # of the pixels that are worth decoding

    @abstractmethod
    def token_ids(self, size: Size) -> list[int]: ...

    @abstractmethod
    def pixels(self, image: Image.Image, size: Size) -> "np.ndarray":
        """float32 [3, height, width]. `size` is the one that gave the tokens; a huge image arrives already shrunk."""

    @abstractmethod
    def prepare(self) -> None:
        """Load what `pixels` needs and text does not."""


class Pixtral(ImageFormat):
    """A token for each cell of a grid, with a break after each row."""

    def __init__(self, ids: tuple[int, int, int], cell: int, longest_side: int) -> None:
        self.image_id, self._break_id, self._end_id = ids
        self._cell = cell  # the side of a token's square, in pixels
        self.longest_side = longest_side

    def token_ids(self, size: Size) -> list[int]:
        width, height = self._stretched(size)
        row = [self.image_id] * (width // self._cell) + [self._break_id]
        rows = row * (height // self._cell)
        return [*rows[:-1], self._end_id]

    def pixels(self, image: Image.Image, size: Size) -> "np.ndarray":
        from mistral_common.tokens.tokenizers.image import transform_image

        return transform_image(image, self._stretched(size))

    def prepare(self) -> None:
        import mistral_common.tokens.tokenizers.image  # noqa: F401

    def _stretched(self, size: Size) -> Size:
        """To whole cells."""
        width, height = (math.ceil(max(side, 1) / self._cell) * self._cell for side in self._fitted(size))
        return width, height

    def _fitted(self, size: Size) -> list[int]:
        ratio = max(max(size) / self.longest_side, 1)
        return [self._to_whole(side / ratio) for side in size]

    def _to_whole(self, side: float) -> int:
        return round(side)


class TransformersPixtral(Pixtral):
    """The same by transformers' rules, which round down and resample differently."""

    def __init__(self, ids: tuple[int, int, int], cell: int, longest_side: int, folder: Path) -> None:
        super().__init__(ids, cell, longest_side)
        self._processor = _Processor(folder)

    def pixels(self, image: Image.Image, size: Size) -> "np.ndarray":
        # The processor would round a thin strip down to nothing, and might give a shrunk image another grid.
        if image.size != size or 0 in self._fitted(size):
            image = image.resize(self._stretched(size), Image.Resampling.BICUBIC)
        return self._processor(image, patch_size=self._cell)[0]

    def prepare(self) -> None:
        self._processor.load()

    def _to_whole(self, side: float) -> int:
        return math.floor(side)


class Idefics3(ImageFormat):
    """One square view of the whole picture. Splitting it into tiles would take up to 17 times the tokens."""

    def __init__(self, image_id: int, token_ids: list[int], longest_side: int, folder: Path) -> None:
        self.image_id = image_id
        self.longest_side = longest_side
        self._token_ids = token_ids
        self._processor = _Processor(folder)

    def token_ids(self, size: Size) -> list[int]:
        return self._token_ids

    def pixels(self, image: Image.Image, size: Size) -> "np.ndarray":
        return self._processor(image, do_image_splitting=False)[0, 0]

    def prepare(self) -> None:
        self._processor.load()


class _Processor:
    """The checkpoint's image processor, loaded at the first picture because it brings in torchvision."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._loaded: Any = None

    def load(self) -> Any:
        with self._lock:
            if self._loaded is None:
                from transformers import AutoImageProcessor

                try:
                    self._loaded = AutoImageProcessor.from_pretrained(self._folder, trust_remote_code=False)
                except (OSError, ValueError) as error:
                    cause = "the model's preprocessor_config.json is missing or damaged, so it cannot take an image"
                    raise InvalidRequest("messages", cause) from error
            return self._loaded

    def __call__(self, image: Image.Image, **options: Any) -> "np.ndarray":
        processor = self.load()
        return processor(image, return_tensors="pt", **options)["pixel_values"].numpy()
