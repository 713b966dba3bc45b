import sys

from distfuse.command import main

sys.exit(main())
