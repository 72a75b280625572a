"""A plugin that ends the process, as a kill would, the moment that it has deleted a checkpoint."""

import os
import shutil


def _delete_and_die(path, *arguments, delete=shutil.rmtree, **keywords):
    delete(path, *arguments, **keywords)
    if os.path.basename(path).startswith("checkpoint-"):
        os._exit(9)


shutil.rmtree = _delete_and_die
