"""Validation against the models that are generated from the OpenAPI file of Open Responses."""

import json

import openresponses_types
import pydantic

MODELS = {
    kind.value: model
    for name, model in vars(openresponses_types).items()
    if name.endswith("StreamingEvent")
    for kind in model.model_fields["type"].annotation
}


def violations(events):
    """What is wrong with each event, by the model for its type. Lifecycle events hold whole response objects."""
    found = []
    for event in events:
        try:
            MODELS[event["type"]].model_validate_json(json.dumps(event), strict=True)
        except pydantic.ValidationError as error:
            found += [f"{event['type']} at {fault['loc']}: {fault['msg']}" for fault in error.errors()]
    return found
