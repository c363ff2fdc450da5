import struct
import threading
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.image import ImageConfig, ImageEncoder, SpecialImageIDs
from PIL import Image, ImageDraw, ImageFile

from mistral_serve import InvalidRequest, Settings
from mistral_serve.documents.limits import Limits, Refused
from mistral_serve.documents.local_files import read_if_local
from mistral_serve.documents.reading import read_document
from mistral_serve.runtime.blocking import wait_for
from testbed.pictures import encoded, noise

pytestmark = pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")

SETTINGS = Settings()
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")
WHITE, RED, BLUE = [255, 255, 255], [255, 0, 0], [0, 0, 255]


def pixels_of(data, settings=SETTINGS):
    return wait_for(read_document(data, Limits(settings, 1540))).pages[1].pixels


def passes_check(data, settings=SETTINGS):
    try:
        wait_for(pixels_of(data, settings).check())
    except Refused:
        return False
    return True


def decode(data, settings=SETTINGS):
    pixels = pixels_of(data, settings)
    image = pixels.decode()
    assert passes_check(data, settings)
    assert image.mode == "RGB"
    assert max(image.size) == 1540 or image.size == pixels.size
    return np.asarray(image).astype(int)


def refusal(data, settings=SETTINGS):
    with pytest.raises(Refused) as caught:
        decode(data, settings)
    assert not passes_check(data, settings)
    return str(caught.value)


def row(mode, *pixels):
    image = Image.new(mode, (len(pixels), 1))
    image.putdata(pixels)
    return image


def png(width, height, depth, colour_type, rows, **chunks):
    """Written by hand, for the kinds that Pillow reads and does not write."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, 0)
    parts = {"IHDR": header, **chunks, "IDAT": zlib.compress(b"".join(b"\0" + line for line in rows)), "IEND": b""}
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(body)) + name.encode() + body + struct.pack(">I", zlib.crc32(name.encode() + body))
        for name, body in parts.items()
    )


@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_known_by_its_bytes(format):
    assert np.abs(decode(encoded(Image.new("RGB", (40, 30), "blue"), format)) - BLUE).max() <= 3


def test_a_phones_photo_keeps_every_pixel():
    photo = noise(63, 63).resize((4032, 3024), Image.Resampling.NEAREST)
    assert pixels_of(encoded(photo, "BMP")).decode().tobytes() == photo.tobytes()


@pytest.mark.parametrize("format", ["PNG", "WEBP", "TIFF"])
def test_alpha_is_laid_on_white(format):
    data = encoded(row("RGBA", (0, 0, 0, 0), (255, 0, 0, 255), (0, 0, 0, 128)), format, lossless=True)
    assert decode(data).tolist() == [[WHITE, RED, [127] * 3]]


HIDDEN_THEN_BLACK = {
    "gray and alpha": encoded(row("LA", (9, 0), (0, 255))),
    "palette": png(2, 1, 8, 3, [b"\0\1"], PLTE=bytes(6), tRNS=b"\0"),
    "gif": encoded(row("RGBA", (9, 9, 9, 0), (0, 0, 0, 255)), "GIF"),
    "colour key": png(2, 1, 8, 2, [b"\1\2\3\0\0\0"], tRNS=b"\0\1\0\2\0\3"),
    "gray key": png(2, 1, 8, 0, [b"\x09\0"], tRNS=b"\0\x09"),
    "2-bit gray key": png(2, 1, 2, 0, [b"\x40"], tRNS=b"\0\1"),
    "4-bit gray key": png(2, 1, 4, 0, [b"\x70"], tRNS=b"\0\7"),
    "16-bit gray key": png(2, 1, 16, 0, [b"\x12\x34\0\0"], tRNS=b"\x12\x34"),
    "16-bit colour key": png(2, 1, 16, 2, [b"\x12\x34" * 3 + bytes(6)], tRNS=b"\x12\x34" * 3),
    "16-bit gray and alpha": png(2, 1, 16, 4, [b"\x12\x34\0\0\0\0\xff\xff"]),
    "16-bit alpha": png(2, 1, 16, 6, [bytes(14) + b"\xff\xff"]),
    "1-bit": encoded(row("1", 255, 0)),
    "fax": encoded(row("1", 255, 0), "TIFF", compression="group4"),
}


@pytest.mark.parametrize("kind", HIDDEN_THEN_BLACK)
def test_every_way_to_say_transparent_gives_white(kind):
    assert decode(HIDDEN_THEN_BLACK[kind]).tolist() == [[WHITE, [0, 0, 0]]]


@pytest.mark.parametrize("format", ["PNG", "GIF", "TIFF"])
@pytest.mark.parametrize("inks", [["white"], ["#eee"], ["white", "black"], ["white", "navy", "red"]])
def test_light_letters_on_a_clear_ground_can_be_seen(inks, format):
    logo = Image.new("RGBA", (60, 60), (255, 255, 255, 0))
    for line, ink in enumerate(inks):
        ImageDraw.Draw(logo).text((5, 5 + 15 * line), "OPEN", ink)
    seen = decode(encoded(logo, format))
    letters = np.asarray(logo)[..., 3] > 200
    assert np.abs(seen[letters] - seen[0, 0]).max(axis=1).min() > 90


def test_white_inside_a_dark_outline_stays_on_white():
    badge = Image.new("RGBA", (20, 20))
    ImageDraw.Draw(badge).rectangle((4, 4, 15, 15), "white", "black")
    assert decode(encoded(badge))[0, 0].tolist() == WHITE


def test_a_palette_with_partial_alpha():
    data = png(2, 1, 8, 3, [b"\0\1"], PLTE=bytes([0, 0, 0, *RED]), tRNS=b"\x80")
    assert decode(data).tolist() == [[[127] * 3, RED]]


# How a camera stores an upright picture under each orientation, from the EXIF standard's table.
STORED = {
    1: lambda a: a, 2: np.fliplr, 3: lambda a: np.rot90(a, 2), 4: np.flipud, 5: lambda a: a.swapaxes(0, 1),
    6: np.rot90, 7: lambda a: np.rot90(a, 2).swapaxes(0, 1), 8: lambda a: np.rot90(a, -1),
}  # fmt: skip


def oriented(upright, orientation, format, **options):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return encoded(Image.fromarray(STORED[orientation](upright)), format, exif=exif, **options)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", STORED)
def test_a_photo_is_turned_upright(format, orientation):
    upright = np.kron([[0, 50, 100], [150, 200, 250]], np.ones((16, 16))).astype(np.uint8)
    assert np.abs(decode(oriented(upright, orientation, format, lossless=True))[..., 0] - upright).max() <= 12


def test_damaged_exif_does_not_lose_the_picture():
    picture = noise(8, 6)
    assert (decode(encoded(picture, exif=b"Exif\0\0not a TIFF header")) == np.asarray(picture)).all()


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (np.array([[0, 0x4040, 0xFFFF]], "<u2"), "PNG"),
        (np.array([[0, 0x4040, 0xFFFF]], ">u2"), "TIFF"),
        (np.array([[0, 0x4040, 0xFFFF]], "int32"), "TIFF"),
        (np.array([[np.nan, 0.25, 1]], "float32"), "TIFF"),
    ],
)
def test_deep_gray_is_scaled_and_not_clipped(values, format):
    assert decode(encoded(Image.fromarray(values), format))[0, :, 0].tolist() == [0, 64, 255]


@pytest.mark.parametrize("compression", ["raw", "tiff_adobe_deflate"])
@pytest.mark.parametrize("values", [np.array([[0, 0x4040, 0xFFFF]], "<u2"), np.array([[0, 0.25, 1]], "float32")])
def test_a_deep_tiff_in_which_zero_is_white_is_no_negative(values, compression):
    black_is_zero, white_is_zero = (struct.pack("<HHIH", 262, 3, 1, value) for value in (1, 0))
    data = encoded(Image.fromarray(values), "TIFF", compression=compression).replace(black_is_zero, white_is_zero)
    assert decode(data)[0, :, 0].tolist() == [255, 191, 0]


def test_a_tiff_of_12_bits_is_not_dark():
    packed = Image.frombytes("I;16", (2, 1), bytes.fromhex("404fff00"))
    sixteen, twelve = (struct.pack("<HHIH", 258, 3, 1, bits) for bits in (16, 12))
    assert decode(encoded(packed, "TIFF").replace(sixteen, twelve))[0, :, 0].tolist() == [64, 255]


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
@pytest.mark.parametrize("profile", [None, b"not a profile"])
def test_cmyk_is_not_inverted(format, profile):
    data = encoded(Image.new("CMYK", (16, 16), (0, 255, 255, 0)), format, icc_profile=profile)
    assert np.abs(decode(data) - RED).max() <= 2


def test_cmyk_follows_its_profile():
    # A press that prints mid gray, and black with all inks: a lookup table from the 16 corners of CMYK to Lab.
    identity, ramp = struct.pack(">9i", *(65536 * np.eye(3, dtype=int)).flat), bytes(range(256))
    corners = bytes([128, 128, 128] * 15 + [0, 128, 128])
    table = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4x4s12s12x4s", 144 + len(table), b"\2\x10\0\0", b"prtrCMYKLab ", b"acsp").ljust(128, b"\0")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    pixel = decode(encoded(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), "JPEG", icc_profile=profile))[0, 0]
    assert np.abs(pixel - 119).max() <= 4  # L* = 50 in sRGB


@pytest.mark.parametrize("format", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_of_several_frames_the_first_is_seen(format):
    first, second = (Image.new("RGB", (16, 16), colour) for colour in ("red", "blue"))
    assert np.abs(decode(encoded(first, format, save_all=True, append_images=[second])) - RED).max() <= 3


def grid(image):
    """By the arithmetic of Mistral's own encoder."""
    return ImageEncoder(ImageConfig(14, 1540, 2), SpecialImageIDs(10, 12, 13))._image_to_num_tokens(image)


@pytest.mark.parametrize("size", [(1, 1), (1, 300), (1540, 1), (1541, 1), (4000, 1), (2, 4000), (1, 200_000)])
def test_any_shape_keeps_its_colour_and_gets_tokens(size):
    image = pixels_of(encoded(Image.new("RGB", size, "red"))).decode()
    assert (np.asarray(image) == RED).all()
    assert min(grid(image)) == 1


@pytest.mark.parametrize("size", [(8000, 6000), (3001, 9001), (20_000, 1019), (4097, 4096)])
def test_a_huge_picture_is_shrunk_upright_and_keeps_its_token_grid(size):
    upright = np.zeros(size[::-1], np.uint8)
    upright[: size[1] // 2, : size[0] // 2] = 255
    image = pixels_of(oriented(upright, 6, "JPEG")).decode()
    assert max(image.size) == 1540
    assert grid(image) == grid(Image.new("1", size))
    assert np.asarray(image)[[[0], [-1]], [0, -1], 0].tolist() == [[255, 0], [0, 0]]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("share", [0.02, 0.5, 0.95])
def test_a_cut_off_file_is_refused(format, share):
    data = encoded(noise(64, 64), format)
    assert "cut off" in refusal(data[: int(len(data) * share)])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"\xef\xbb\xbf\n<!DOCTYPE html><svg>", "web page"),
        (b"<?xml version='1.0'?>\n<svg>", "SVG"),
        (b"PK\x03\x04", "Office"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "not an image"),  # Pillow would run Ghostscript
    ],
)
def test_what_is_not_a_picture_is_named(data, cause):
    assert cause in refusal(data)


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=150)
@given(format=st.sampled_from(FORMATS), damage=st.dictionaries(st.integers(0, 200), st.integers(0, 255)))
def test_damage_gives_a_picture_or_a_refusal_and_the_check_foretells_which(format, damage):
    data = bytes(damage.get(index, byte) for index, byte in enumerate(encoded(noise(12, 12), format)))
    settings = SETTINGS.model_copy(update={"max_image_pixels": 9999})
    try:
        mode = pixels_of(data, settings).decode().mode
    except Refused:
        mode = None
    assert mode == ("RGB" if passes_check(data, settings) else None)


def test_the_check_refuses_colours_that_cannot_be_converted(monkeypatch):
    data = encoded(Image.new("CMYK", (8, 8)), "TIFF")
    assert passes_check(data)
    monkeypatch.setattr(Image.Image, "convert", lambda *_: 1 / 0)  # which kinds Pillow lacks differs by release
    assert not passes_check(data)


def test_the_limit_on_pixels():
    data = encoded(noise(30, 20))
    assert decode(data, Settings(max_image_pixels=600)).shape == (20, 30, 3)
    assert "30 x 20 pixels, and the limit is 599" in refusal(data, Settings(max_image_pixels=599))


@pytest.mark.parametrize("size", [(12_000, 10_001), (60_000, 60_000)])
def test_too_many_pixels_are_refused_from_the_header_alone(size):
    assert "120,000,000" in refusal(png(*size, 8, 2, []))


def test_the_most_pixels_allowed_are_decoded():
    assert decode(encoded(Image.new("L", (12_000, 10_000)), "JPEG")).shape == (1283, 1540, 3)


def test_huge_pictures_share_one_thread_and_so_its_memory(monkeypatch):
    threads, load = set(), ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: threads.add(threading.get_ident()) or load(image))
    pixels = pixels_of(encoded(Image.new("L", (4200, 4200)), "JPEG"))
    with ThreadPoolExecutor(3) as pool:
        assert len(list(pool.map(lambda _: pixels.decode(), range(3)))) == 3
    assert len(threads) == 1


def test_a_local_file_is_found_as_people_name_it(tmp_path, monkeypatch):
    path = tmp_path / "café #1 50%.png"
    path.write_bytes(b"12345")
    monkeypatch.setenv("HOME", str(tmp_path))
    for name, base in [(str(path), None), (path.name, tmp_path), (f"~/{path.name}", None), (path.as_uri(), None)]:
        assert read_if_local(name, Settings(max_image_bytes=5), base or Path()) == b"12345"
    with pytest.raises(InvalidRequest, match="limit of 4 bytes"):
        read_if_local(str(path), Settings(max_image_bytes=4))


@pytest.mark.parametrize("url", ["https://images.test/a.png?b", "HTTP://images.test", "data:;base64,AAAA"])
def test_a_url_is_no_local_file(url):
    assert read_if_local(url, SETTINGS) == url


@pytest.mark.parametrize(
    ("name", "cause"),
    [("nothing.png", "No such file"), (".", "Is a directory"), ("a\0b", "null"), ("s3://k:SECRET@b/c", "s3://")],
)
def test_a_local_file_that_cannot_be_read_says_why(name, cause, tmp_path):
    with pytest.raises(InvalidRequest, match=cause) as caught:
        read_if_local(name, SETTINGS, tmp_path)
    assert "SECRET" not in str(caught.value)
