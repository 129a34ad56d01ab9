from specops.cli.main import main

raise SystemExit(main())
