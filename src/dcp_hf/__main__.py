from dcp_hf.cli import main

raise SystemExit(main())
