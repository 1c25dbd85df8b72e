"""The `orgpipes` command: one module a command, heavy imports inside the functions."""
