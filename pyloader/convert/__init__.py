"""Brings other formats into ours."""
