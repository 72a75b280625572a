import sys

from experiments.wrong_labels import main

sys.exit(main())
