from kvbus.cli.main import main

main()
