"""WebDataset's tar files. The members of a sample share their path up to the first dot of the file's name."""
