"""What `fma serve` keeps on disk in its state directory.

`directory` chooses and locks that directory, `applied` stores the models of the last `fma apply`,
`keys` stores the digests of the named keys, and `admin_token` publishes the token with which local
commands administer the server. `key_file` holds keys for a server that has no such directory,
and `key_secret` reads the Helm chart's Secret, which has such a file.
`request_log/` keeps the records of requests, and their totals.
"""
