"""Imports the C++ engine, and says what to do if that fails."""

import importlib

from pyloader.errors import BuildError

try:
    importlib.import_module("pyloader._core")
except ImportError as error:
    raise BuildError(
        f"pyloader's engine cannot be loaded: {error}. If that names libjpeg or libpng, install them (apt install "
        "libjpeg-dev libpng-dev). If this is a source folder that was never built, run Python from another folder, or "
        "build it here: pip install --no-build-isolation --editable ."
    ) from None
