from samewise.cli import main

raise SystemExit(main())
