"""Readers of other formats, for both opening and converting."""
