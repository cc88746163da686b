"""This package starts or joins a Ray cluster for `fma serve`, and deploys the application to it.

Ray reads many environment variables when it is imported. So every module here imports Ray inside
its functions, which run after those variables have been set.
"""
