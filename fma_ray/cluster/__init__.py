"""Starting or joining a Ray cluster, and deploying to it.

Ray reads many variables when it is imported, so it is imported late, after they are set.
"""
