"""This package is the controller's side of the launchers: which should run, and which do."""
