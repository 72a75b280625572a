"""`swift-ext score`: answers a dataset with each checkpoint, and says how well it did."""
