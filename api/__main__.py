"""`python -m cbns`, which is how torchrun starts it."""

import sys

from cbns.cli import main

sys.exit(main())
