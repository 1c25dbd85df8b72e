"""The rows of `names.py` for `orgpipes.watch`."""

WATCH_NAMES = {
    "orgpipes.planning.additions": "orgpipes.released.additions",
    "orgpipes.watch:LONGEST_BURST_POLLS": "orgpipes.watch.command:LONGEST_BURST_POLLS",
    "orgpipes.watch:LONGEST_RETRY_SECONDS": "orgpipes.watch.command:LONGEST_RETRY_SECONDS",
    "orgpipes.watch:Watcher": "orgpipes.watch.command:Watcher",
    "orgpipes.watch:poller": "orgpipes.released.watch:poller",
    "orgpipes.watch:watch": "orgpipes.released.watch:watch",
    "orgpipes.watch.apply:Applier": "orgpipes.released.watch:Applier",
    "orgpipes.watch.apply:REFUSALS_LOGGED": "orgpipes.released.watch:REFUSALS_LOGGED",
    "orgpipes.watch.changes": "orgpipes.released.watch",
    "orgpipes.watch.changes:delay_changes": "orgpipes.watch.apply:delay_changes",
    "orgpipes.watch.follower:BrokerFollower": "orgpipes.watch.loop:BrokerFollower",
    "orgpipes.watch.follower:TROUBLE_PAUSE_SECONDS": "orgpipes.watch.look:TROUBLE_PAUSE_SECONDS",
    "orgpipes.watch.look:Look": "orgpipes.released.watch:Look",
    "orgpipes.watch.look:look_at_broker": "orgpipes.released.watch:look_at_broker",
    "orgpipes.watch.loop:poller": "orgpipes.released.watch:poller",
    "orgpipes.watch.loop:watch": "orgpipes.released.watch:watch",
}
