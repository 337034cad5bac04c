"""Encodes, decodes and regroups nested records: an interpreter's typical allocations."""

import json


def record(number: int) -> dict[str, object]:
    lines = [{"item": f"part-{number * k % 977}", "price": k * 1.25} for k in range(6)]
    return {"id": number, "customer": f"c{number % 311}", "lines": lines}


def main() -> None:
    records = [record(number) for number in range(4000)]
    for _ in range(16):
        groups: dict[str, list[str]] = {}
        for entry in json.loads(json.dumps(records)):
            groups.setdefault(entry["customer"], []).extend(line["item"] for line in entry["lines"])
        assert len(groups) == 311


main()
