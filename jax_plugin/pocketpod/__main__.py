from pocketpod.cli import main

main()
