"""A launcher holds some of a node's devices and runs the engines on them.

It decides nothing: the controller tells it which engine to start, put to sleep, wake or stop. It
imports no Ray, so that tests can run it in one event loop. Begin reading at `launcher.Launcher`.

Preparing a model   `fetcher`, with `downloader` and `local_files`; `checks` for flags and commits
Starting an engine  `starter`, with `runtime` (which Python) and `zygote_pool` (what to fork)
One engine          `engine` (its transitions), with `engine_client`, `warm_up` and `health`
All the engines     `engine_table`, and `locks` to keep their operations apart
Memory              `memory`, `sleeper_monitor` (the check before a wake) and `node`
Reporting           `stats`, `exits`, `engine_reports` and `log_store`
"""
