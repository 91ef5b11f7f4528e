from stepstream.cli import main

main()
