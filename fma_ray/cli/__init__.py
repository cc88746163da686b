"""The `fma` command."""
