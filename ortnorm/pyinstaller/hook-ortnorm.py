"""Tells PyInstaller what it cannot find from ortnorm's import statements."""

from PyInstaller.utils.hooks import collect_dynamic_libs

from ortnorm import _DEFINING_MODULES

binaries = collect_dynamic_libs("ortnorm")
hiddenimports = [f"ortnorm.{module}" for module in _DEFINING_MODULES.values()]
module_collection_mode = "pyz+py"
"""The cache's key is a digest of the source, so that a new release of a program never gets an old optimized model."""
