"""The scheduling core, driven by a list of requests and a clock of its own."""
