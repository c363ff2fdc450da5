"""Pictures drawn for tests."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def word(text):
    image = Image.new("RGB", (512, 256), "white")
    ImageDraw.Draw(image).text((256, 128), text, fill="black", font=ImageFont.load_default(110), anchor="mm")
    return image


def circle(colour):
    image = Image.new("RGB", (384, 384), "white")
    ImageDraw.Draw(image).ellipse((72, 72, 312, 312), fill=colour)
    return image


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(image):
    return "data:image/png;base64," + base64.b64encode(encoded(image)).decode()


def image_part(image):
    return {"type": "image_url", "image_url": {"url": data_url(image)}}
