"""A launcher holds some of a node's devices and runs the engines on them.

It decides nothing: the controller tells it which engine to start, put to sleep, wake, swap or stop.
It imports no Ray, so that tests can run it in one event loop. Begin reading at `launcher.Launcher`.

- `parts` builds the modules' objects, and connects them.
- `fetcher` prepares a revision, with `downloader` and `local_files`.
- `groups` and `lora_ranks` say which engines a revision can use.
- `adapter_tables` lists each revision's adapters for its engines, with `adapter_finder`.
- `profiler` finds a model's kind and size before it is downloaded.
- `model_checks` checks a model's flags and looks up its commit, without starting it.
- `starter` starts an engine. `runtime` chooses its Python, `zygote_pool` forks its process, and
  `profiling` says how long it holds its devices. `start_results` reads what it has measured.
- `switcher` has the steps of a sleep, a wake and a stop.
- `swapper` has those of a swap, and `served_models` records whose images an engine keeps.
- `engine` has an engine's transitions, with `transitions`, `engine_plan` and `engine_client`.
- `adapter_sender` tells an engine which adapters its model has.
- `health`, `warm_up` and `output_monitor` check that an engine still works.
- `engine_table` holds all the engines, and `locks` keeps their operations apart.
- `borrowing` ends the engines on borrowed GPUs if the bridge's Lease runs out.
- `memory` and `node` measure. `sleeper_monitor` checks GPU memory before a wake.
- `stats`, `exits`, `engine_reports`, `engine_load` and `log_store` report to the controller.
"""
