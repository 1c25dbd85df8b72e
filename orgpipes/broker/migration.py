"""Makes an internal `orgpipes.records` anew as an ordinary exchange, with all its records.

A broker's backup leaves an internal exchange out and keeps its bindings, and then cannot be imported. The
name stays, so that a watcher of the release that made it internal still reads the records.
"""

from orgpipes.broker import writer
from orgpipes.broker.management import Management
from orgpipes.errors import Refusal
from orgpipes.topology.names import RECORDS, RECORDS_COPY
from orgpipes.topology.records import with_copies

TRIES = 3


def migrate_records(api: Management) -> None:
    """At every moment one of the two exchanges has every record, and all readers read both."""
    for _ in range(TRIES):
        records = with_copies(writer.read_records(api), writer.read_records(api, RECORDS_COPY))
        if _is_internal(api):
            writer.add_records(api, records, RECORDS_COPY)
            if _is_internal(api):  # another run may have finished meanwhile
                api.call("DELETE", "exchanges", api.vhost, RECORDS, allow=(404,))
        writer.add_records(api, records)
        # An older watcher that looked in between has made it internal again, perhaps with a wrong owner.
        stored = writer.read_records(api)
        if not _is_internal(api) and records <= stored:
            writer.remove_records(api, stored - with_copies(stored, records))
            api.call("DELETE", "exchanges", api.vhost, RECORDS_COPY, allow=(404,))
            return
    raise Refusal(f"Something keeps making {RECORDS} internal. Upgrade every running `orgpipes watch`.")


def _is_internal(api: Management) -> bool:
    found = api.call("GET", "exchanges", api.vhost, RECORDS, params={"disable_stats": "true"}, allow=(404,))
    return bool(found and found["internal"])
