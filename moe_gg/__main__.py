"""`python -m moe_gg`, the same command line as `moe-gg`."""

import sys

from moe_gg.cli import main

sys.exit(main())
