from nntrainer_cli.cli.main import main

main()
