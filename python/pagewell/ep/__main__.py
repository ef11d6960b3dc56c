import typer

from pagewell.ep._command import main

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
app.command(context_settings={"help_option_names": ["-h", "--help"]})(main)
app()
