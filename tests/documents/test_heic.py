from pathlib import Path

import numpy as np
import pytest

from tests.documents.reading import read, refusal

# White, 64 x 128, with its upper left quarter red. It is stored on its side, as a phone stores a portrait photo.
PHOTO = Path(__file__).with_name("sideways.heic").read_bytes()


def test_a_heic_photo_is_turned_upright_once():
    (page,) = read(PHOTO)
    pixels = np.asarray(page.pixels.decode()).astype(int)
    assert (page.pixels.size, pixels.shape) == ((64, 128), (128, 64, 3))
    assert np.abs(pixels[[[9], [-9]], [9, -9], 1] - [[0, 255], [255, 255]]).max() < 8


@pytest.mark.parametrize("share", [0.05, 0.5, 0.95])
def test_a_cut_off_one_is_refused(share):
    assert "cut off" in refusal(PHOTO[: int(len(PHOTO) * share)])


def test_the_limit_on_pixels_holds():
    assert "max_image_pixels" in refusal(PHOTO, max_image_pixels=64 * 128 - 1)
