"""The gateway: a plain ASGI application in front of the engines. It runs without Ray."""
