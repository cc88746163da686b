"""Stand-ins for what cannot run in a test, such as a GPU, and engines that fail on demand."""
