from secateur.cli.main import main

main()
