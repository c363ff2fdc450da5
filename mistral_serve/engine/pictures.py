"""From a picture's file to its embeddings, a slice at a time, so that answers under way keep moving."""

import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from mistral_serve.model.tower import Encoding, Tower
from mistral_serve.runtime import hardware
from mistral_serve.schemas.tokens import PromptImage

SLICE_SECONDS = 0.1  # that the tower may take of a step, though a layer is never cut short


@dataclass(frozen=True)
class PictureWork:
    """What a slice did for one picture. With neither embeddings nor an error, there is more to do."""

    digest: bytes
    embeddings: Tensor | None = None
    error: Exception | None = None


class Pictures:
    def __init__(self, tower: Tower, decoding: Executor, remembered_tokens: int) -> None:
        """`decoding` turns files into pixels, one at a time, outside the steps."""
        self.tower, self._decoding, self._remembered_tokens = tower, decoding, remembered_tokens
        self.on_decoded: Callable[[], None] = lambda: None
        self._pixels: dict[bytes, Future[np.ndarray]] = {}  # all three are by digest
        self._encodings: dict[bytes, Encoding] = {}  # one at most
        # The prefix cache alone would not do: a picture's last tokens share a block with the text after it.
        self._remembered: OrderedDict[bytes, Tensor] = OrderedDict()

    def work_on(self, images: list[PromptImage]) -> PictureWork | None:
        """Bring one of these pictures nearer to its embeddings, and drop all others. None if none has pixels yet."""
        if not (images or self._pixels):
            return None
        self._keep_only({image.digest for image in images})
        for image in images:
            if image.digest in self._remembered:
                self._remembered.move_to_end(image.digest)
                return PictureWork(image.digest, self._remembered[image.digest])
            if image.digest not in self._pixels:
                self._pixels[image.digest] = self._decoding.submit(self._decode, image)
                self._pixels[image.digest].add_done_callback(lambda _: self.on_decoded())

        decoded = [digest for digest, pixels in self._pixels.items() if pixels.done()]
        digest = next(iter(self._encodings or decoded), None)
        if digest is None:
            return None
        try:
            work = PictureWork(digest, self._encode_a_slice(digest))
        except Exception as error:
            work = PictureWork(digest, error=error)
        if work.error or work.embeddings is not None:
            self._keep_only(self._pixels.keys() - {digest})
        return work

    def close(self) -> None:
        self._keep_only(set())
        self._decoding.shutdown()

    def _decode(self, image: PromptImage) -> np.ndarray:
        self.tower.build()
        return image.load_pixels()

    def _encode_a_slice(self, digest: bytes) -> Tensor | None:
        if digest not in self._encodings:
            self._encodings[digest] = self.tower.encode(self._pixels[digest].result())
        deadline = time.monotonic() + SLICE_SECONDS
        try:
            while True:
                # Or the clock would time only the launches. It waits for the layer before, so the device never idles.
                wait = hardware.mark(self.tower.device)
                next(self._encodings[digest])
                wait()
                if time.monotonic() >= deadline:
                    return None
        except StopIteration as end:
            self._remember(digest, end.value)
            return end.value

    def _remember(self, digest: bytes, embeddings: Tensor) -> None:
        self._remembered[digest] = embeddings
        while sum(map(len, self._remembered.values())) > self._remembered_tokens:
            self._remembered.popitem(last=False)

    def _keep_only(self, digests: set[bytes]) -> None:
        for digest in self._pixels.keys() - digests:
            self._pixels.pop(digest).cancel()
            self._encodings.pop(digest, None)
