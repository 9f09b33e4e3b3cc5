"""Adapters for training frameworks. Each imports its framework only when it is itself imported."""
