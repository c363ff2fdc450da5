from mistral_serve.entrypoints.cli import main

raise SystemExit(main())
