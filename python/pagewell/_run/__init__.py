"""`pagewell run`. `_boot` and `record` run in the command's processes, and the rest in the one that starts it."""
