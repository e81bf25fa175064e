"""A trainer of a vision model. It only reports; the assertions are in images.test.js."""

from types import SimpleNamespace

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import tokenwire

run = SimpleNamespace()


def connect(url, weights_root, model):
    run.client = tokenwire.Client(url, weights_root=weights_root)
    run.processor = AutoProcessor.from_pretrained(model)
    run.model = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32).requires_grad_(False)


def prompt_ids(messages):
    return run.processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)[0]


def logprobs(prefix):
    """At each position that carries a loss, the rollout's logprob and the trainer's."""
    batch = run.client.fetch_batch(prefix, default_reward=0)
    inputs = batch.image_inputs(run.processor)
    logits = run.model(input_ids=batch.input_ids, attention_mask=batch.attention_mask, **inputs).logits[:, :-1]
    trained = batch.loss_mask[:, 1:]
    tempered = logits[trained] / batch.temperatures[:, 1:][trained][:, None]
    own = tempered.log_softmax(-1).gather(-1, batch.input_ids[:, 1:][trained][:, None])[:, 0]
    return {"rollout": batch.logprobs[:, 1:][trained].tolist(), "trainer": own.tolist()}


def push_other_vision(version):
    """Changes only what reads images, so nothing but an image can show whether the engine has followed."""
    for weight in run.model.model.connector.parameters():
        weight.mul_(0.5)
    run.client.push_weights(run.model, version=version)
