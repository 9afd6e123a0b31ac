"""The `kvbus` command."""
