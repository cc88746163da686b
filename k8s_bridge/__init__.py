"""The Kubernetes bridge, which implements llm-d's dual-Pods protocol on top of fma-ray.

In that protocol a user creates a *requester* Pod, which holds GPUs and runs only a small stub. The
bridge binds it to a *provider* Pod, which serves inference on those GPUs. A provider is either
*launcher-backed* (a proxy for an engine under one of fma-ray's launchers) or *direct* (the user's
own server, which the scheduler treats as an external engine). A requester and its provider are a
*pair*.

Read the package in this order:

- `bridge` takes the Lease, which lets only one bridge write to Kubernetes at a time.
- `reconciler` turns each change into work on a queue.
- `rules` decides what to do, without I/O. `sharing` has its arithmetic for shared GPUs.
- `step_runner` carries the decisions out, and `controller_client` reports them to the controller.
- `problem_reporter` shows what has gone wrong, as Events and in `fma status`.
- `kube` has the parts that any Kubernetes controller has.
- `programs` has what runs inside the requester and provider Pods.
"""
