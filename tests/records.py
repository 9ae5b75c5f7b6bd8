"""Small tables of records, with times given as seconds after `T0`."""

import pyarrow as pa

from firstlight.data.records import Records
from firstlight.schema import SCHEMAS, moment

T0 = 1_767_225_600.0  # 2026-01-01T00:00:00Z


def table(stream, rows):
    schema = SCHEMAS[stream]
    times = {field.name for field in schema if pa.types.is_timestamp(field.type)}
    timed = [{key: moment(T0 + value) if key in times else value for key, value in row.items()} for row in rows]
    return pa.Table.from_pylist(timed, schema)


def item(item_id, published_at=0, **fields):
    dated = {"valid_from": fields["updated_at"]} if "updated_at" in fields else {}
    return {"item_id": item_id, "published_at": published_at, **fields, **dated}


def shown(user_id, item_id, timestamp, **fields):
    return {"user_id": user_id, "item_id": item_id, "timestamp": timestamp, "kind": "impression", **fields}


def click(user_id, item_id, timestamp, dwell_s=30.0, **fields):
    return shown(user_id, item_id, timestamp, kind="click", dwell_s=dwell_s, **fields)


def store(home, **streams):
    records = Records(home)
    for stream, rows in streams.items():
        records.log.append(stream, table(stream, rows))
    return records
