"""The controller feeds events to the scheduler, and carries out the actions that it returns.

It runs in one event loop, and needs no Ray. Start at `controller.py`, which builds the other parts.

Each audience has its own API:

- `gateways/` admits requests, publishes routes, and notices a dead gateway.
- `admin.py` serves administrators, with `apply/` for changes of models and `observability/` for
  the status, events and metrics. `helm.py` takes changes from the Helm chart, and
  `config_file.py` compares the file of `fma serve` with what is served.
- `request_log.py` passes the gateways' records to the request log, and answers its queries.
- `bridge_sync.py` serves the Kubernetes bridge, and `borrowing.py` follows its Lease.

They share these parts:

- `launchers/` keeps launchers running, notices a dead one, and asks for more GPUs.
- `executor.py` performs the scheduler's operations on launchers.
- `open_calls.py` keeps a call open until the scheduler has answered it.
- `registry.py` holds the models, and saves them through `store.py` for the next controller.
- `sizing/` finds out each model's kind and memory, and plans the automatic shares.
- `adapter_pinner.py` finds the weights of the models' adapters, with `adapter_search.py`.
"""
