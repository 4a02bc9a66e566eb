"""An exception in a plugin, as the rest of one line."""

import os
import sysconfig
import traceback
from pathlib import Path

from jax import errors


def explain(error: Exception) -> str:
    libraries = (sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}{os.sep}", "<frozen")
    own = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(libraries) and "site-packages" not in frame.filename
    ]
    place = f" at line {own[-1].lineno} of {own[-1].filename}" if own else ""
    if isinstance(error, errors.TracerArrayConversionError):
        return f"gives a traced array to NumPy{place}; use jax.numpy"
    if isinstance(error, errors.ConcretizationTypeError | errors.TracerIntegerConversionError):
        return f"uses a traced number in Python{place}; use jnp.where, or declare an int or a bool"
    return f"fails{place}: {type(error).__name__}: {str(error).partition(chr(10))[0]}"
