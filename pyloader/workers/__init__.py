"""Worker processes, and the way of a batch from them to the process that started them."""
