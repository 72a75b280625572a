"""`swift-ext convert`: writes rows from the files that labelling tools export.

One module for each format reads it into `labels.Labelled` images. `placing` fits their boxes to the image files, and
`rows` words the questions and replies.
"""
