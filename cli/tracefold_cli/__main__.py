from tracefold_cli.main import main

main()
