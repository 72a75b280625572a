"""`swift-ext label`: answers a pile of files, and says which answers a person should check."""
