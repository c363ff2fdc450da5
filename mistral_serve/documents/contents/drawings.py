"""What Word and Excel draw beside the text: pictures, charts, and the words in shapes."""

import io
from typing import Any

from PIL import Image, ImageOps

from mistral_serve.documents.contents.sections import table

_SHARE = 100_000  # of a side, in a crop
_DEGREE = 60_000


def picture_as_shown(data: bytes, picture: Any) -> bytes:
    """Cropped and turned as its element says. The file holds it whole, with whatever was cut away."""
    crop, placing = picture.find(".//{*}srcRect"), picture.find(".//{*}xfrm")
    cuts = [0 if crop is None else max(int(crop.get(side, 0)), 0) / _SHARE for side in "ltrb"]
    turn = 0 if placing is None else round(int(placing.get("rot", 0)) / _DEGREE / 90) % 4
    if not any(cuts) and not turn:
        return data
    try:
        with Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "GIF", "BMP"]) as stored:
            image = ImageOps.exif_transpose(stored)
            (width, height), (left, top, right, bottom) = image.size, cuts
            image = image.crop((width * left, height * top, width * (1 - right), height * (1 - bottom)))
            image.rotate(-90 * turn, expand=True).save(
                file := io.BytesIO(), stored.format, quality=95, compress_level=1
            )
    except (OSError, ValueError, Image.DecompressionBombError):  # the reader of pictures will say what is wrong
        return data
    return file.getvalue()


def words_in(drawing: Any) -> str:
    """Of a shape, a diagram or a chart's titles."""
    lines = ("".join(run.text or "" for run in line.iterfind("{*}*/{*}t")) for line in drawing.iterfind(".//{*}p"))
    return "\n".join(filter(None, lines))


def chart_text(chart: Any) -> str:
    """The values that it draws, with a row for each series."""

    def values(series: Any, *names: str) -> list[str]:
        points = [point for name in names for point in series.iterfind(f"{{*}}{name}//{{*}}pt")]
        found = {int(point.get("idx", 0)): point.findtext("{*}v", "") for point in points}
        return [found.get(index, "") for index in range(max(found, default=-1) + 1)]

    rows: list[list[str]] = []
    for series in chart.iterfind(".//{*}ser"):
        if (labels := ["", *values(series, "cat", "xVal")]) not in rows:
            rows.append(labels)
        rows.append([series.findtext("{*}tx//{*}v", ""), *values(series, "val", "yVal")])
    return "\n".join(filter(None, ["[Chart]", words_in(chart), table(rows)]))
