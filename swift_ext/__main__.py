import sys

from swift_ext.cli import main

sys.exit(main())
