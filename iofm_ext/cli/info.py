"""`iofm info`."""

import json
import os
from argparse import Namespace
from typing import Any

from iofm_ext.data.encoder import printable
from iofm_ext.trained import Predictor, model_file


def run(arguments: Namespace) -> None:
    predictor = model_file.load(arguments.model)
    facts = _facts(predictor, os.path.getsize(arguments.model))
    if arguments.json:
        print(json.dumps(facts))
        return
    print(f"{facts['model']} for the {facts['task']} task\n\n{predictor.encoder.schema()}")
    formats = {column["name"]: column["format"] for column in facts["columns"]}
    for title, section in (
        ("formats", formats),
        *((k, facts[k]) for k in ("plan", "metrics", "size")),
    ):
        shown = {printable(k): _words(v) for k, v in section.items() if v not in (None, {})}
        print(f"\n{title}" if shown else f"\n{title}: none")
        for name, text in shown.items():
            print(f"  {name:{max(map(len, shown))}}  {text}")


def _facts(predictor: Predictor, file_bytes: int) -> dict[str, Any]:
    encoder, history = predictor.encoder, predictor.history
    formats = encoder.formats()
    columns: dict[str, dict[str, Any]] = {}
    for field in encoder.fields:
        name = field.column or field.name
        new = {"name": name, "kind": field.kind, "format": formats.get(name), "fields": {}}
        columns.setdefault(name, new)["fields"][field.name] = field.size
        if field.shares is not None:
            columns[name]["of"] = encoder.fields[field.shares].name
    for name in encoder.ignored:
        columns[name] = {"name": name, "kind": "ignore", "format": None, "fields": {}}
    return {
        "model": predictor.plan.model_name,
        "task": predictor.task,
        "label": encoder.settings.label,
        "classes": encoder.classes,
        "columns": list(columns.values()),
        "plan": predictor.plan.to_json()["options"],
        "metrics": history.final or history.best.metrics,  # on the validation rows
        "size": {
            "parameters": sum(parameter.numel() for parameter in predictor.model.parameters()),
            "ids": sum(field.size for field in encoder.fields if field.shares is None),
            "bytes": file_bytes,
        },
    }


def _words(value: Any) -> str:
    if isinstance(value, dict) and "type" in value:  # a format
        facts = [
            f"{k} {_words(v) if k == 'item' else repr(v)}"
            for k, v in value.items()
            if k != "type" and v is not None
        ]
        return value["type"] + (f" ({', '.join(facts)})" if facts else "")
    if type(value) in (int, float):
        return f"{value:,}" if isinstance(value, int) else f"{value:.6g}"
    return printable(str(value))
