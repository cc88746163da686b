"""Pure decisions: what has been observed goes in, and steps come out."""
