"""The rules for names. The services apply them only after the upload, which for the real model is 15 GB."""

import re

from mistral_serve.errors import SetupError


def check_model_name(name: str, *, unity_catalog: bool) -> None:
    if not unity_catalog:
        if not name.strip() or re.search("[/:]", name):
            raise SetupError(f"{name!r} cannot name a registered model: it must not be blank or hold / or :")
        return
    parts = name.split(".")
    if len(parts) != 3 or not all(parts):
        raise SetupError(f"{name!r} is not a Unity Catalog name, which has three parts: catalog.schema.model")
    for part in parts:
        if len(part) > 255:
            raise SetupError(f"a part of a Unity Catalog name has at most 255 characters, not {len(part)}")
        if refused := re.search(r"[\s/\x00-\x1f\x7f]", part):
            raise SetupError(f"{name!r} is not a Unity Catalog name: its parts cannot hold {refused[0]!r}")


def check_endpoint_name(name: str) -> None:
    if not re.fullmatch("[A-Za-z0-9_-]{1,63}", name):
        raise SetupError(f"{name!r} cannot name an endpoint; give --endpoint 1 to 63 letters, digits, - and _")


def split_model_uri(uri: str) -> tuple[str, str]:
    """The Unity Catalog name and the version in `models:/catalog.schema.model/3`, whose scheme may be left out."""
    match = re.fullmatch("(?:models:/)?(.+)/([1-9][0-9]*)", uri)
    if not match:
        raise SetupError(
            f"{uri!r} is not a version of a registered model, such as models:/catalog.schema.model/1; "
            "`mistral-serve mlflow log --register NAME` prints one"
        )
    check_model_name(match[1], unity_catalog=True)
    return match[1].lower(), match[2]  # Unity Catalog stores names in lower case
