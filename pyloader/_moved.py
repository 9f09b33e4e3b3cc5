"""Keeps importable the path by which saved files name `Ragged`."""

from __future__ import annotations

import sys
import types

import pyloader
from pyloader.base import ragged

vars(pyloader)["read"] = sys.modules["pyloader.read"] = types.ModuleType("pyloader.read")
vars(sys.modules["pyloader.read"])["ragged"] = sys.modules["pyloader.read.ragged"] = ragged
