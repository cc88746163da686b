"""This package shows operators what the controller knows: status, events, GPU time, metrics."""
