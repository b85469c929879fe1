"""Reads a BP3 export with ADIOS2, checks it against the main file, and prints it as JSON.

usage: read_export.py OUT.bp MAIN_FILE
"""

import json
import sys
from pathlib import Path
from typing import Any

import adios2

COLUMNS = ("offset", "length", "rank", "task", "epoch", "timestamp_ns")


def rows_of(arrays: dict[str, Any], main: bytes) -> list[dict[str, int]]:
    """The rows of a block, whose bytes must lie end to end in its payload."""
    columns = (arrays[name].tolist() for name in COLUMNS)
    rows = [dict(zip(COLUMNS, row)) for row in zip(*columns, strict=True)]
    wanted = b"".join(main[row["offset"] :][: row["length"]] for row in rows)
    assert arrays["payload"].tobytes() == wanted, "a block's payload differs"
    return rows


def blocks_of(stream: Any, main: bytes) -> list[dict[str, Any]]:
    blocks = []
    step = stream.current_step()
    for number, info in enumerate(stream.engine.blocks_info("length", step)):
        arrays = {name: stream.read(name, block_id=number) for name in (*COLUMNS, "payload")}
        bounds = (arrays["length"].min(), arrays["length"].max())
        assert (int(info["Min"]), int(info["Max"])) == bounds, info
        blocks.append({"subfile": int(info["WriterID"]), "rows": rows_of(arrays, main)})
    return blocks


def read(path: str, main: bytes) -> dict[str, Any]:
    with adios2.FileReader(path) as reader:
        attributes = {name: reader.read_attribute(name) for name in reader.available_attributes()}
        variables = reader.available_variables()
        whole = bool(variables.get("payload", {}).get("Shape"))
        if whole:
            assert reader.read("payload").tobytes() == main, "the payload differs"
            rows_of({name: reader.read(name) for name in variables}, main)
    steps = []
    if variables:
        with adios2.Stream(path, "r") as stream:
            steps = [blocks_of(stream, main) for _ in stream.steps()]
    end = 0
    rows = (row for step in steps for block in step for row in block["rows"])
    for row in sorted(rows, key=lambda row: row["offset"]):
        assert row["offset"] == end, f"{row} follows byte {end}"
        end += row["length"]
    assert end == len(main), f"the rows end at byte {end}"
    return {"attributes": attributes, "whole": whole, "steps": steps}


if __name__ == "__main__":
    json.dump(read(sys.argv[1], Path(sys.argv[2]).read_bytes()), sys.stdout)
