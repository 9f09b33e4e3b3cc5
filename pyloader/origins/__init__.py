"""Where the rows of a `Dataset` come from: our folders and URLs, Arrow, Parquet, and Hugging Face datasets."""
