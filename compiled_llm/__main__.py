import sys

from compiled_llm.cli.main import main

sys.exit(main())
