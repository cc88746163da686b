"""The gateway's side of named keys. Nothing here calls the controller for an inference request.

`cache` follows the controller's keys, `policy` decides what a key may ask for, `rate_limits` and
`token_estimate` count what it uses, and `endpoints` serves /fma/v1/keys.
"""
