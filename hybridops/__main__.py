import sys

from hybridops._cli import main

sys.exit(main())
