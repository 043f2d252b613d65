from fastcloze.cli import main

main()
