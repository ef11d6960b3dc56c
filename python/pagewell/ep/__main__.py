import typer

from pagewell.ep._command import main

typer.run(main)
