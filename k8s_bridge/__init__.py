"""llm-d's dual Pods on fma-ray: the bridge, and the requester and provider programs."""
