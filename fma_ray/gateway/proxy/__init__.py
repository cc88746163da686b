"""This package, the *token path*, carries an inference request to an engine, and its response back.

`inference.py` reads the request and finds its model, `reverse_proxy.py` chooses an engine and
retries, and `response_streamer.py` sends the response to the client. This code runs for every
request and every token, so it is raw ASGI, and calls the controller only if no engine is awake.
"""
