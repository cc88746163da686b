"""A double for KubeRay 1.7's operator, which makes that operator's writes to a real API server.

It runs no Ray. `testkit.doubles.kuberay` is the other half, which runs Ray and has no API server.

Each write has a comment with its file and line in KubeRay, below ray-operator/controllers/ray/
unless the path says otherwise. Where a function's name follows, the line is the call that leads to
the write, and the function makes it. The lines are those of v1.7.0, except that `@bc86bb7` marks
those of that commit, from the development of 1.7.

Left out are Events, suspension, incremental upgrades, multi-host groups, the replacement of failed
Pods, and the commands and variables that the operator gives to containers.
"""
