from pyloader.storage.cache import DiskCache

__all__ = ["DiskCache"]
