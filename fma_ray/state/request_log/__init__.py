"""The request log's files: a SQLite database, and JSON lines for log shippers.

`store` is the entry point, which does all the work in a thread of its own. `database` has the
schema, `rows` the records, and `totals` the usage by key and model. `json_lines` copies committed
rows to a file.
"""
