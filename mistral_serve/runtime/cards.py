"""The GPUs that can be planned for by name. Importing this needs no torch, so `--help` may list them."""

# GiB that torch reports for the whole card, rounded down. With ECC, that is well under the advertised size.
CARDS = {
    "T4": 14.5, "A10": 21.9, "L4": 22.0, "RTX4090": 23.5, "A100-40GB": 39.4, "L40S": 44.3, "A100": 79.1, "H100": 79.1,
    "H200": 139.7,
}  # fmt: skip
OTHER_NAMES = {"A10G": "A10", "A100-80GB": "A100", "H100-80GB": "H100"}
CUDA_GIB = 0.5  # an allowance for the process's own context on the card
