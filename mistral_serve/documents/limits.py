"""How many bytes a request's images may have, each and together."""

from mistral_serve.settings import Settings


class Refused(Exception):
    """Why one URL gave no image."""


class Allowance:
    """Shared by one request's downloads, which all run in one event loop."""

    def __init__(self, settings: Settings) -> None:
        self._each = settings.max_image_bytes
        self._together = settings.max_total_image_bytes
        self._spent = 0

    def check_file(self, size: int) -> None:
        if size > self._each:
            raise Refused(f"the image is larger than the limit of {self._each:,} bytes (max_image_bytes)")

    def spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._together:
            raise Refused(
                f"the request's images are together larger than the limit of {self._together:,} bytes "
                "(max_total_image_bytes); send fewer or smaller ones"
            )
