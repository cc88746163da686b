"""The gateway's part in the drain of its node.

`hook_socket.py` talks to the Pod's preStop hook, `clients.py` moves the clients to other gateways,
and `node_drain.py` reports to the controller and decides when the hook may return.
"""
