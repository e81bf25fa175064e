"""Validation against the Open Responses OpenAPI file."""

import json
import pathlib

import jsonschema


def violations(spec_file, events):
    """What is wrong with each event, by the schema for its type. Lifecycle events hold whole response objects."""
    spec = json.loads(pathlib.Path(spec_file).read_text(encoding="utf-8"))
    schemas = {
        schema["properties"]["type"]["enum"][0]: schema
        for name, schema in spec["components"]["schemas"].items()
        if name.endswith("StreamingEvent")
    }
    return [
        f"{event['type']} at {error.json_path}: {error.message}"
        for event in events
        for error in jsonschema.Draft202012Validator(
            {**schemas[event["type"]], "components": spec["components"]}
        ).iter_errors(event)
    ]
