"""The end-to-end check in a kind cluster, which `make check-kind` runs."""
