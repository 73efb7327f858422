import sys

from headscope.cli import main

sys.exit(main())
