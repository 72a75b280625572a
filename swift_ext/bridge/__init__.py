"""Everything that touches ms-swift. Each wrapper defers to ms-swift for models that are not ours."""
