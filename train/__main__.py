"""`torchrun … -m outlast.train CONFIG [key=value…]`: trains with no supervisor."""

import sys

from .entry.standalone import main

sys.exit(main(sys.argv[1:]))
