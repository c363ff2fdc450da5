"""The options of a request as the commands spell them."""

FLAGS: dict[str | int, str] = {
    "max_tokens": "--max-tokens",
    "temperature": "--temperature",
    "json_schema": "--json-schema",
    "confidence": "--confidence",
    "endpoint": "--endpoint",
}
