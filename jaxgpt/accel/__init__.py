"""All that depends on the hardware or on XLA. It changes speed and rounding, never the result."""
