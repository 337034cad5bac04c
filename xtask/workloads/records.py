"""Encodes, decodes and regroups nested records: an interpreter's typical allocations."""

import json
import sys


def record(number: int) -> dict[str, object]:
    lines = [{"item": f"part-{number * k % 977}", "price": k * 1.25} for k in range(6)]
    return {"id": number, "customer": f"c{number % 311}", "lines": lines}


def main() -> None:
    records = [record(number) for number in range(4000)]
    times = int(sys.argv[1]) if len(sys.argv) > 1 else 1
    for _ in range(16 * times):
        groups: dict[str, list[str]] = {}
        for entry in json.loads(json.dumps(records)):
            groups.setdefault(entry["customer"], []).extend(line["item"] for line in entry["lines"])
        assert len(groups) == 311


main()
