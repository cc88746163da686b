"""Finding, downloading and identifying the files of a model."""
