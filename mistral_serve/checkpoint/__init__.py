"""From a checkpoint to tensors: finding, reading and quantizing them, and what they leave of the memory."""
