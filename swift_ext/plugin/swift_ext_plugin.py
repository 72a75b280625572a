"""For `--external_plugins`. ms-swift puts this folder first on `sys.path`, so nothing else may live here."""

import swift_ext

swift_ext.register()
