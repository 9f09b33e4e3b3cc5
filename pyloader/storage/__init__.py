"""Files on a disk or at a URL: manifests, commits and the cache on disk."""
