"""The `specops` command."""
