"""Finds the files of a source, and opens or converts each file format.

`listing` finds the files, `registry` says which format claims them, and each is a `base.Format`.
"""
