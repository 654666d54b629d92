from prefetch._cli.main import main

raise SystemExit(main())
