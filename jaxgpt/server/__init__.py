"""The HTTP service: a thin layer over a run directory."""
