"""What fma-ray's parts are called in Ray."""

APPLICATION = "fma"
BUILDER = "actors.app:build"
CONTROLLER_STARTER = "actors.controller:start_controller"
NAMESPACE = "fma"
CONTROLLER_NAME = "fma-controller"
BRIDGE_NAME = "fma-bridge"
LAUNCHER_PREFIX = "fma-launcher-"
