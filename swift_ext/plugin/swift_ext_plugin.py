"""For `--external_plugins`. ms-swift puts this folder first on `sys.path`, so nothing else may live here."""

import swift_ext
from swift_ext import terminal

swift_ext.register()
terminal.attach()
