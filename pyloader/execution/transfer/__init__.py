"""Copies batches from the host to the device."""
