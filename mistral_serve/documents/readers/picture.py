"""From an image file to the picture that a person sees in it: upright, 8-bit RGB, on white."""

import contextlib
import io
import math
import time
import warnings
from collections.abc import Iterator

import numpy as np
from pi_heif import HeifImageFile
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import X_RESOLUTION, Y_RESOLUTION, TiffImageFile

from mistral_serve.documents.kinds import is_heic, other_kind
from mistral_serve.errors import InvalidRequest, Where
from mistral_serve.runtime.workers import TEXT_WORKERS, Workers
from mistral_serve.settings import Settings

# Pillow knows forty formats, and hands some to other programs. A caller reaches only these.
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
# Of CPU time, to list a TIFF's frames: enough for thousands. Each is found only by way of all those before it, and a
# small file can give each 65,535 tags.
LISTING_SECONDS = 2.0
_PREVIEW_OR_MASK = 0b101  # bits of a TIFF frame's NewSubfileType
_ROTATIONS = {  # by EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# A phone's 12 megapixels reach the model's own encoder untouched. That encoder takes 12 bytes a pixel, so more is
# shrunk here.
ORDINARY_PIXELS = 4096 * 4096

# Of each kind, huge pictures get one thread. A lock would not do: malloc keeps what a thread has freed for that thread,
# up to 1 GB here. Checks queue apart, so that a picture that is about to run never waits behind them.
_CHECKS = Workers("image-checks", {1024 * 1024: 2, ORDINARY_PIXELS: 2, math.inf: 1})
_HUGE_DECODES = Workers("huge-images", {math.inf: 1})

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # max_image_pixels takes its place


def page_frames(data: bytes, field: Where, settings: Settings) -> list[int]:
    """The frames that are pages. Only a TIFF has several: of an animation, the first picture stands for it."""
    with _opened(data, field, settings) as image:
        if not isinstance(image, TiffImageFile):
            return [0]
        frames, deadline = [], time.thread_time() + LISTING_SECONDS
        while time.thread_time() < deadline:
            if not image.tag_v2.get(ExifTags.Base.NewSubfileType, 0) & _PREVIEW_OR_MASK:
                frames.append(image.tell())
            if not image.tag_v2.next:
                return frames or [0]
            image.seek(image.tell() + 1)  # which raises at a frame that is cut off, where `n_frames` would just stop
        raise InvalidRequest(field, f"it takes more than {LISTING_SECONDS:g} s to list the TIFF's pages; split it")


def image_size(data: bytes, field: Where, settings: Settings, frame: int = 0) -> tuple[int, int]:
    """The upright width and height, from the header alone."""
    with _opened(data, field, settings, frame) as image:
        width, height = _in_square_pixels(image)
        return (height, width) if _orientation(image) >= 5 else (width, height)


def decode_image(data: bytes, field: Where, settings: Settings, longest_side: int, frame: int = 0) -> Image.Image:
    """Decode by what the bytes are.

    The size is kept, except that a huge or hair-thin picture is scaled to `longest_side`, as the encoder would.
    """
    with _opened(data, field, settings, frame) as image:
        size = width, height = _in_square_pixels(image)
        huge = width * height > ORDINARY_PIXELS
        ratio = max(size) / longest_side
        thin = min(size) <= ratio  # the encoders would scale its short side to no pixels at all
        if ratio > 1 and (huge or thin):
            size = max(1, round(width / ratio)), max(1, round(height / ratio))
        if huge:
            return _HUGE_DECODES.submit(math.inf, _render, image, size).result()
        return _render(image, size)


async def check_image(data: bytes, field: Where, settings: Settings, frame: int = 0) -> None:
    """Raise what `decode_image` would, at less cost, a few pictures at a time, and keeping no pixels."""
    width, height = await TEXT_WORKERS.run(len(data), image_size, data, field, settings, frame)
    await _CHECKS.run(width * height, _try_decoding, data, field, settings, frame)


def _try_decoding(data: bytes, field: Where, settings: Settings, frame: int) -> None:
    # Not Pillow's `verify`, which reads only a PNG's checksums and passes a JPEG that is cut off.
    with _opened(data, field, settings, frame) as image:
        _load(image, (1, 1))
        _on_white(_in_8_bits(image.crop((0, 0, 1, 1))))  # whether colours convert depends on their kind alone


@contextlib.contextmanager
def _opened(data: bytes, field: Where, settings: Settings, frame: int = 0) -> Iterator[Image.Image]:
    """Read the header, and turn whatever Pillow raises, now or while decoding, into the caller's mistake."""
    try:
        with contextlib.closing(_open(data)) as image:
            if frame:
                image.seek(frame)
            if image.width * image.height > settings.max_image_pixels:
                raise InvalidRequest(
                    field,
                    f"the image has {image.width:,} x {image.height:,} pixels, and the limit is "
                    f"{settings.max_image_pixels:,} (max_image_pixels)",
                )
            yield image
    except InvalidRequest:
        raise
    except UnidentifiedImageError:
        known = f"not an image in a known format ({', '.join(FORMATS)}, HEIC), nor a PDF"
        raise InvalidRequest(field, f"{known}: it is {other_kind(data)}") from None
    except Image.DecompressionBombError:
        limit = min(settings.max_image_pixels, 2 * (Image.MAX_IMAGE_PIXELS or 0))
        raise InvalidRequest(field, f"the image has more than {limit:,} pixels (max_image_pixels)") from None
    except Exception as error:  # Pillow's decoders raise a dozen kinds on damaged bytes
        raise InvalidRequest(field, f"the image is cut off or damaged ({error})") from None


def _open(data: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(data), formats=FORMATS)
    except UnidentifiedImageError:
        if not is_heic(data):  # only now, since an AVIF may begin the same way
            raise
    return HeifImageFile(io.BytesIO(data))  # not registered, which would change Pillow for the whole program


def _in_square_pixels(image: Image.Image) -> tuple[int, int]:
    """A standard fax has half as many lines to the inch as columns, and viewers stretch it."""
    if isinstance(image, TiffImageFile):
        across, down = (float(image.tag_v2.get(tag, 0)) for tag in (X_RESOLUTION, Y_RESOLUTION))
        if 0 < down * 1.5 < across < down * 2.5 and image.tag_v2.get(ExifTags.Base.Orientation, 1) < 5:
            return image.width, round(image.height * across / down)
    return image.size


def _orientation(image: Image.Image) -> int:
    """Phones store a portrait photo sideways with a tag that says so. The model sees pixels only."""
    if image.format == "TIFF":  # Pillow turns these itself
        return 1
    try:
        # PNG's own method would decode the picture, to look for a tag behind it that browsers ignore.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation, 1)
    except Exception:  # viewers show a photo whose tags are damaged
        return 1
    return orientation if orientation in _ROTATIONS else 1


def _render(image: Image.Image, size: tuple[int, int]) -> Image.Image:
    rotation = _ROTATIONS.get(_orientation(image))
    _load(image, size)
    image = _on_white(_in_8_bits(image)).resize(size, Image.Resampling.BICUBIC, reducing_gap=3)
    image.info.clear()  # or a later step would apply its rotation or transparency again
    return image if rotation is None else image.transpose(rotation)


def _load(image: Image.Image, size_needed: tuple[int, int]) -> None:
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
    values = np.asarray(image)
    if image.mode.startswith("I;16"):
        gray = (values >> 8).astype(np.uint8)
    else:  # 32 bits have no customary white, so viewers stretch the values
        levels = np.nan_to_num(values.astype(np.float32), copy=False, posinf=0, neginf=0)
        levels -= levels.min(initial=0)
        levels *= 255 / levels.max(initial=1)
        gray = levels.round(out=levels).astype(np.uint8)
    if "transparency" in image.info:
        gray[values == image.info["transparency"]] = 255
    return Image.fromarray(gray)


def _on_white(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        page = Image.new("RGB", image.size, "white")
        page.paste(image, mask=image)
        return page
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        # Inks have no colour without their profile, and Pillow's plain formula is garish.
        with contextlib.suppress(ImageCms.PyCMSError):
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return image if image.mode == "RGB" else image.convert("RGB")
