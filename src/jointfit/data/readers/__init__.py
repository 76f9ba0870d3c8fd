"""One reader for each kind of file. Each returns the wanted columns as a `Sheet`."""
