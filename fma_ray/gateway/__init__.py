"""The gateway is the ASGI application in front of the engines. It runs without Ray.

Start at `app.py`, which checks each request's credentials. Inference requests then take the token
path in `proxy/`, which is raw ASGI for speed. Starlette routes all other requests, in
`endpoints.py` and `admin.py`. `model_kinds.py` says which models may serve each inference route.

A gateway keeps no state that matters, so several may run at once. It learns where the engines are
from `route_cache.py`, and which of them have died from `heartbeat.py`. `outbox.py` holds the
records of its requests only until the request log has them.
"""
