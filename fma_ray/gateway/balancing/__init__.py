"""This package chooses which of a model's awake replicas gets a request.

`prefixes.py` hashes the start of a request's prompt, and `choice.py` has the rule. Both are pure,
and give the same result in every gateway, so gateways agree on a conversation's replica without
sharing a table. `balancer.py` gives the rule each replica's load. None of this runs for a model
with one replica. docs/routing.md explains the rule to users.
"""
