"""`swift-ext check`: reads a dataset as training will, without the weights."""
