"""The record of a request, as the gateway, the controller, the log's store and clients all see it.

`record` has its fields, `explanation` says in a sentence where its time went, and `log_api` has the
calls that deliver and query records. They need msgspec, and so are not part of `protocol`.
"""
