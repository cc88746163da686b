"""Works out what fits where, from a config and some devices, without a running cluster.

It sits between the config and the scheduler: `policies` translates one for the other,
`launcher_plan` says which launchers a node gets, `feasibility` whether every model could run on
them, and `packing` how many whole GPUs some shares need.

Three modules give `gpu: auto` its meaning. `needs` sizes one model, `auto_shares` divides one kind
of device among all the models, and `pools` does that for each kind in a cluster. `together` says
which models such a plan has awake at once.
"""
