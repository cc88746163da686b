"""The environment variables that put the gateway on Ray Serve's fast path.

`fma serve` sets them before it starts Ray. The Helm chart has a generated copy, so run
`python -m charts.generate` after changing them.
"""


def fast_path_env(port: int) -> dict[str, str]:
    """Return the variables with which the gateway replica listens on `port` itself, unproxied."""
    return {
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_DIRECT_INGRESS_MIN_HTTP_PORT": str(port),
        "RAY_SERVE_DIRECT_INGRESS_MAX_HTTP_PORT": str(port + 1),
        # These two delays give a load balancer time to notice a change, and there is none here.
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
        "RAY_SERVE_PORT_QUARANTINE_S": "0",
        # By default Serve does both ten times a second, which a single replica does not need.
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.3",
        "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
    }
