import sys

from xla_ws.cli.main import main

sys.exit(main())
