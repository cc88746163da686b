"""The parts of any Kubernetes controller: API client, informer, work queue, Lease and Events.

They have the names that they have in controller-runtime, and know nothing about dual Pods. This is
the only package that imports the `kubernetes` library.
"""
