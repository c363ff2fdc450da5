"""The KV cache is handed out in blocks. A sequence's block table lists its blocks in order."""

BLOCK_SIZE = 16
PADDING_BLOCK = 0  # never handed out: the padding rows of a graph write here


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def slot_of(table: list[int], position: int) -> int:
    """Where a position's keys and values lie, counting tokens from the start of the cache."""
    return table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
