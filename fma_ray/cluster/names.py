"""The names under which fma-ray's application and actors appear in Ray."""

APPLICATION = "fma"
NAMESPACE = "fma"
CONTROLLER_NAME = "fma-controller"
BRIDGE_NAME = "fma-bridge"
LAUNCHER_PREFIX = "fma-launcher-"  # The launcher's id follows.
GATEWAY_PREFIX = "fma-gateway-"  # Ray's id of the node follows.

# These are import strings, because `actors` imports this package and never the reverse.
BUILDER = "actors.app:build"
CONTROLLER_FINDER = "actors.controller:find_controller"
CONTROLLER_STARTER = "actors.controller:start_controller"
