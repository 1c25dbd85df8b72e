"""The `orgpipes` command: heavy imports are inside the functions, which keeps --help quick."""
