"""`python -m graph_quant` is the `graph-quant` command."""

from graph_quant.cli import main

raise SystemExit(main())
