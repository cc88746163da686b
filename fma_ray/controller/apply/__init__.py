"""This package changes the models of a running server: it checks, tries, and then commits."""
