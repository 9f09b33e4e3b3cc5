"""The work that Python does for one batch. It is the same on a thread and in a worker process."""
