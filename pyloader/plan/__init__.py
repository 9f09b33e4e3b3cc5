"""Decides what each field becomes in a batch, and where each of its steps runs."""
