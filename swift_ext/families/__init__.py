"""One folder for each publisher's models. Families never import each other."""
