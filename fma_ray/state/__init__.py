"""What `fma serve` keeps on disk in its state directory.

`directory` chooses and locks that directory, `applied` stores the models of the last `fma apply`,
and `admin_token` publishes the token with which local commands administer the server.
"""
