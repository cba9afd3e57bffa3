"""Reads back what the real wandb client wrote. It has no public reader of its own."""

import json
import struct

from wandb.proto.wandb_internal_pb2 import Record

# A LevelDB log after a 7-byte file header: blocks hold fragments of protobuf records.
BLOCK = 32768
HEADER = struct.Struct("<IHB")
WHOLE, LAST = 1, 4


def records(path):
    data, found, pieces = path.read_bytes(), [], b""
    for start in range(0, len(data), BLOCK):
        block, at = data[start : start + BLOCK], 0 if start else 7
        while at + HEADER.size <= len(block):
            _, size, kind = HEADER.unpack_from(block, at)
            at += HEADER.size + size
            if at > len(block):
                return found
            pieces += block[at - size : at]
            if kind in (WHOLE, LAST):
                found.append(Record.FromString(pieces))
                pieces = b""
    return found


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


class OfflineRun:
    def __init__(self, run_dir):
        (self.path,) = run_dir.glob("wandb/offline-run-*/*.wandb")
        self.records = records(self.path)
        self.history = [values(record.item) for record in self.all("history")]

    def all(self, kind):
        return [getattr(record, kind) for record in self.records if record.HasField(kind)]

    def summary(self):
        return values(item for record in self.all("summary") for item in record.update)

    def table(self, name):
        path = self.path.parent / "files" / self.summary()[name]["path"]
        table = json.loads(path.read_text())
        return [dict(zip(table["columns"], row, strict=True)) for row in table["data"]]


def curve(history, name, axis="train/step"):
    return [(row[axis], row[name]) for row in history if name in row]
