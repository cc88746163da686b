"""This package, the *token path*, carries an inference request to an engine, and its response back.

`inference.py` reads the request and finds its model, `reverse_proxy.py` chooses an engine and
retries, and `response_streamer.py` sends the response to the client. Each adds what it learns to
the request's trace (`request_trace.py`), which ends as its record. This code runs for every request
and every token, so it is raw ASGI, has its own HTTP client (`engine_connections.py`), and calls the
controller (`controller_queue.py`) only if no engine is awake. `wait_comments.py` keeps a stream
alive during a long wait.
"""
