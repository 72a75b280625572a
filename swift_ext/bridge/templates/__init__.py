"""ms-swift templates: they turn a row into tokens and a list of rows into a batch."""
