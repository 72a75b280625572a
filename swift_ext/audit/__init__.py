"""`swift-ext audit`: ranks rows by how likely their label is wrong."""
