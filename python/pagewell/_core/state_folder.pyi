from pathlib import Path

def prepare() -> Path:
    """Creates the folder if need be. Raises OSError, with the cause and the remedy, if it cannot be used."""
