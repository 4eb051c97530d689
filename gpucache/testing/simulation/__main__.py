"""`python -m gpucache.testing.simulation`."""

import sys

from gpucache.testing.simulation.command import main

sys.exit(main())
