"""python -m convsmith"""

from convsmith.cli.app import main

main()
