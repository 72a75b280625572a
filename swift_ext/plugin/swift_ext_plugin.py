"""For `--external_plugins`. ms-swift puts this folder first on `sys.path`, so nothing else may live here."""

import gc

import swift_ext
from swift_ext import terminal

swift_ext.register()
terminal.attach()
if not gc.isenabled():
    # `bridge.entry` has paused collections for the imports. What those made stays, and need never be walked.
    gc.freeze()
    gc.enable()
