"""Flags in, one library call, text or JSON out. Importing this loads no JAX."""
