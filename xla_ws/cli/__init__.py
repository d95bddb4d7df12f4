"""The `xla-ws` command: one module for each subcommand."""
