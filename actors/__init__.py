"""This package puts fma-ray's parts into Ray actors, and builds the Serve application.

It only composes. Each actor holds an object from `fma_ray` or `k8s_bridge`, which does the work
and runs without Ray. `cluster` and `store` implement the controller's Cluster, GatewayRunner and
RecordStore on Ray. Whatever is private to Ray is used through `fma_ray.cluster.ray_internals`.
"""
