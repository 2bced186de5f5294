from ortnorm.tools.cli import main

main()
