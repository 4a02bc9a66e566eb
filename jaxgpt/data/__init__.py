"""From a file to batches: reading, tokenizers, splits and packing. Nothing here imports JAX."""
