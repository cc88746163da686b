"""This package is the controller's side of the gateways: admission, routes, load and heartbeats."""
