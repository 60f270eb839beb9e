"""Lets `python -m tokentape` run the command line."""

from tokentape.cli import main

main()
