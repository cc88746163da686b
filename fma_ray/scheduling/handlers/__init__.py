"""Records each event in the state, with one module for each source of events.

A handler says what has happened and what is wanted, and leaves the decisions to the planner. It
changes the state only through the methods of `ClusterState` and its tables, which mark what has
to be planned again. `Scheduler._record` calls the handlers.
"""
