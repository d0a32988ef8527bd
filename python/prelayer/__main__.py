import sys

from prelayer.cli import main

sys.exit(main())
