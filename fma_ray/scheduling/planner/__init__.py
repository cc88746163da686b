"""Decides what happens next, for the models and portions that an event has left dirty.

`loop` runs two stages until nothing is dirty:

- `model_review` works out what one model needs, and queues a `PendingActivation` for it.
  `reservation_review` does so for its reservations, and `admission` deals with its requests.
- `device_planner` goes through the queues of some portions, and returns a `DevicePlan` of what to
  preempt, evict, wake and start. It builds that with `plan_builder`, and changes nothing itself.
  `readiness` tells it which activations have to wait for something other than room.

`prewarmer` places preloads and standby replicas on a timer. `resizer` compares the engines with a
new plan of automatic shares. `explain` writes the reasons that users see.

The planner's comments use these words:

- A *place* is the portions on which an engine runs or would run.
- A *pin* is an engine, or a pending activation, that replicas.min or a reservation keeps awake.
- An *opportunistic* activation is a scale-up, a restart, a preload or a standby replica. It
  displaces only *quiet* engines, which have been idle for a while or are already leaving.
- An activation is *overdue* once it has waited for its model's max_wait.
"""
