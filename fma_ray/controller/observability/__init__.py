"""This package shows operators what the controller knows: the status, events and metrics."""
