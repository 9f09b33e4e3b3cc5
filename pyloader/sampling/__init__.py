"""Shuffling and sharding: which rank sees which sample and when, and the state that saves the position."""
