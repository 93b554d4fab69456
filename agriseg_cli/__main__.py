import sys

from agriseg_cli.main import main

sys.exit(main())
