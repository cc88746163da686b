"""Fork processes from code that is already imported, and make sure that none outlives its launcher.

    launcher ─▶ zygote ─fork─▶ supervisor ─fork─▶ job process ─▶ whatever the engine starts
        └────── liveness socket ───┘

A zygote is a Python process that has imported an engine's libraries and then only forks, so that a
start skips those imports. Each fork runs one job, such as an engine or a download, under a
supervisor that ends the job's whole process tree when the job exits or the launcher dies.

`zygote`, `process_tree` and `log` run in the launcher. `boot`, `forkserver` and `supervisor` run
under the engine's interpreter, which may have none of fma-ray's dependencies, so this package uses
only the standard library.
"""
