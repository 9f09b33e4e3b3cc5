"""Datasets at URLs: their stores, the cache on disk, and publishing to them."""
