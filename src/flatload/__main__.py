"""`python -m flatload`."""

import sys

from flatload.cli import main

sys.exit(main())
