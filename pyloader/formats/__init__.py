"""Finds the files of a source, and opens or converts each file format."""
