"""From an image file to the picture that a person sees in it: upright, 8-bit RGB, on a ground that shows it.

With Pillow alone, since numpy would be a third of the install without the engine.
"""

import contextlib
import io
import math
import re
import warnings
from collections.abc import Iterator
from functools import partial, reduce
from typing import Any, cast

from pi_heif import HeifImageFile
from PIL import ExifTags, Image, ImageChops, ImageCms, ImageMath, ImageOps, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import BITSPERSAMPLE, PHOTOMETRIC_INTERPRETATION

from mistral_serve.documents.document import Page, Pixels, Reader, Size
from mistral_serve.documents.limits import Refused
from mistral_serve.runtime.workers import TEXT_WORKERS, Workers

# Pillow knows forty formats, and hands some to other programs. A caller reaches only these.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "AVIF")
_HEIC = re.compile(rb"(?s)....ftyp(hei|hev|mif1|msf1)")
_START = re.compile(rb"(?s)\x89PNG|\xff\xd8\xff|RIFF....WEBP|GIF8[79]a|BM.{13}\0\0\0|....ftypavi")
# A phone's 12 megapixels reach the model's own encoder untouched. That encoder takes 12 bytes a pixel, so more is
# shrunk here.
ORDINARY_PIXELS = 4096 * 4096

# Of each kind, huge pictures get one thread. A lock would not do: malloc keeps what a thread has freed for that thread,
# up to 1 GB here. Checks queue apart, so that a picture that is about to run never waits behind them.
_CHECKS = Workers("image-checks", {1024 * 1024: 2, ORDINARY_PIXELS: 2, math.inf: 1})
_HUGE_DECODES = Workers("huge-images", {math.inf: 1})

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # max_image_pixels takes its place


class Picture(Reader):
    """One page. Of an animation, the first picture stands for it."""

    @staticmethod
    def recognizes(data: bytes) -> bool:
        return bool(_START.match(data) or _HEIC.match(data))

    async def pages(self, numbers: list[int]) -> list[Page]:
        return [await TEXT_WORKERS.run(len(self.data), self._page, number) for number in numbers]

    def _page(self, number: int) -> Page:
        """From the header alone."""
        with self._opened(number) as image:
            (width, height), orientation = self._layout(image)
        size = (height, width) if orientation >= 5 else (width, height)
        check = partial(_CHECKS.run, width * height, self._try_decoding, number)
        return Page(pixels=Pixels(size, partial(self._decode, number), check))

    def _decode(self, number: int) -> Image.Image:
        """The size is kept, except that a huge or hair-thin picture is scaled to the model's, as the encoder would."""
        with self._opened(number) as image:
            (width, height), orientation = self._layout(image)
            huge = width * height > ORDINARY_PIXELS
            ratio = max(width, height) / self.limits.longest_side
            thin = min(width, height) <= ratio  # the encoders would scale its short side to no pixels at all
            if ratio > 1 and (huge or thin):
                width, height = max(1, round(width / ratio)), max(1, round(height / ratio))
            render = partial(_render, image, (width, height), orientation)
            return _HUGE_DECODES.submit(math.inf, render).result() if huge else render()

    def _try_decoding(self, number: int) -> None:
        # Not Pillow's `verify`, which reads only a PNG's checksums and passes a JPEG that is cut off.
        with self._opened(number) as image:
            _load(image, (1, 1))
            _in_rgb(_in_8_bits(image.crop((0, 0, 1, 1))))  # whether colours convert depends on their kind alone

    @contextlib.contextmanager
    def _opened(self, number: int) -> Iterator[Any]:
        """Read the header, and turn whatever Pillow raises, now or while decoding, into a refusal."""
        limit = self.limits.settings.max_image_pixels
        try:
            with contextlib.closing(self._open(number)) as image:
                if image.width * image.height > limit:
                    size = f"{image.width:,} x {image.height:,}"
                    raise Refused(f"the image has {size} pixels, and the limit is {limit:,} (max_image_pixels)")
                yield image
        except Refused:
            raise
        except UnidentifiedImageError:
            raise Refused("the image is cut off or damaged, or stores its pixels in an unknown way") from None
        except Image.DecompressionBombError:
            limit = min(limit, 2 * (Image.MAX_IMAGE_PIXELS or 0))
            raise Refused(f"the image has more than {limit:,} pixels (max_image_pixels)") from None
        except Exception as error:  # Pillow's decoders raise a dozen kinds on damaged bytes
            raise Refused(f"the image is cut off or damaged ({error})") from None

    def _open(self, number: int) -> Image.Image:
        try:
            return Image.open(io.BytesIO(self.data), formats=FORMATS)
        except UnidentifiedImageError:
            if not _HEIC.match(self.data):  # only now, since an AVIF may begin the same way
                raise
        return HeifImageFile(io.BytesIO(self.data))  # not registered, which would change Pillow for the whole program

    def _layout(self, image: Any) -> tuple[Size, int]:
        """Its size as it is stored, and its EXIF orientation: phones store a portrait photo sideways."""
        try:
            # PNG's own method would decode the picture, to look for a tag behind it that browsers ignore.
            orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
        except Exception:  # viewers show a photo whose tags are damaged
            orientation = 1
        return image.size, orientation if orientation in range(1, 9) else 1


def _render(image: Image.Image, size: Size, orientation: int) -> Image.Image:
    _load(image, size)
    image = _in_rgb(_in_8_bits(image)).resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    image.info.clear()  # or a later step would apply its rotation or transparency again
    image.getexif()[ExifTags.Base.Orientation] = orientation  # the one that gave the page its size
    ImageOps.exif_transpose(image, in_place=True)
    return image


def _load(image: Image.Image, size_needed: Size) -> None:
    image.draft(None, size_needed)  # a JPEG can be decoded at down to an eighth of its size
    _mend_colour_key(image)
    image.load()


def _mend_colour_key(image: Image.Image) -> None:
    """Pillow scales a PNG's pixels to 8 bits, but not the one colour that stands for transparent."""
    if isinstance(image, PngImageFile) and (key := image.info.get("transparency")):
        layout = image.tile[0].args
        if layout == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in key)
        elif layout in ("L;2", "L;4"):
            image.info["transparency"] = key * (85 if layout == "L;2" else 17)


def _in_8_bits(image: Image.Image) -> Image.Image:
    """Scale deep gray. Pillow's own conversion clips it, which leaves a 16-bit scan blank."""
    if not image.mode.startswith(("I", "F")):
        return image
    tags, alpha = getattr(image, "tag_v2", {}), None
    if image.mode.startswith("I;16"):
        values, spare_bits = image.convert("I"), tags.get(BITSPERSAMPLE, [16])[0] - 8
        gray = values.point([value >> spare_bits for value in range(1 << 16)], "L")
        if (clear := image.info.get("transparency")) is not None:
            alpha = values.point([255 * (value != clear) for value in range(1 << 16)], "L")
    else:
        gray = _stretched(image.convert("F"))
    if tags.get(PHOTOMETRIC_INTERPRETATION) == 0:  # white is zero, which Pillow heeds only up to 8 bits
        gray = ImageChops.invert(gray)
    return Image.merge("LA", [gray, alpha]) if alpha else gray


def _stretched(levels: Image.Image) -> Image.Image:
    """32 bits have no customary white, so viewers stretch the values."""
    not_finite = ImageMath.lambda_eval(lambda given: (given["x"] * 0 != 0) * 255, x=levels)
    levels.paste(0, mask=not_finite.convert("L"))
    least, most = cast(tuple[float, float], levels.getextrema())
    black = min(least, 0)
    scale = 255 / max(most - black, 1)
    return levels.point(lambda level: (level - black) * scale + 0.5).convert("L")


def _in_rgb(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        page = Image.new("RGB", image.size, _ground_for(image))
        page.paste(image, mask=image)
        return page
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Inks have no colour without their profile, and Pillow's plain formula is garish.
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")


def _ground_for(image: Image.Image) -> str:
    """White, unless light shapes border on the clear part, as the letters of a logo for a dark page do."""
    sample = image.resize((min(image.width, 1024), min(image.height, 1024)), Image.Resampling.NEAREST)
    gray, clear = sample.convert("L"), sample.getchannel("A").point(lambda alpha: 255 * (alpha < 32))
    steps = [(0, 1), (0, -1), (1, 0), (-1, 0)]
    beside_clear = reduce(ImageChops.lighter, (clear.crop((x, y, x + clear.width, y + clear.height)) for x, y in steps))
    outline = gray.histogram(ImageChops.subtract(beside_clear, clear))
    if sum(outline[225:]) <= 0.02 * sum(outline):
        return "white"
    return "gray" if any(gray.histogram(ImageChops.invert(clear))[:64]) else "black"
