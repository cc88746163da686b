"""The arithmetic of GPUs that several Pods share, through KAI Scheduler or through DRA.

KAI is NVIDIA's Kubernetes scheduler, and DRA is Kubernetes' Dynamic Resource Allocation.

The results have to agree with KAI's own, so these modules follow its rules and its rounding even
where simpler ones would do. They do no I/O.
"""
