from kimo.cli import main

main(prog_name="kimo")
