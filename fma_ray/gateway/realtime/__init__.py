"""The gateway's side of /v1/realtime, which is vLLM's WebSocket for transcription.

A session goes through the inference endpoint as one request. `client_socket.py` reads its client,
and `session.py` connects that to an engine.
"""
