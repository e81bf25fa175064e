"""A trainer of a vision model. It only reports; the assertions are in images.test.js."""

from types import SimpleNamespace

import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

import tokenwire

run = SimpleNamespace()


def connect(url, weights_root, model):
    run.url, run.root = url, weights_root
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


def grpo_step():
    """One step of TRL's trainer on an image. Returns its own largest gap to the sampler's logprobs."""
    from datasets import Dataset
    from PIL import Image
    from trl import GRPOConfig, GRPOTrainer

    from tokenwire.trl import use_tokenwire

    use_tokenwire(run.root)
    config = GRPOConfig(
        output_dir=f"{run.root}/trl",
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=run.url,
        max_steps=1,
        optim="sgd",
        per_device_train_batch_size=2,
        num_generations=2,
        max_completion_length=6,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
    )
    run.model.lm_head.requires_grad_(True)
    example = {
        "prompt": [{"role": "user", "content": "What colour is this?"}],
        "image": Image.new("RGB", (96, 40), "gold"),
    }
    trainer = GRPOTrainer(
        model=run.model,
        args=config,
        processing_class=run.processor,
        reward_funcs=lambda completions, **_: [float(index) for index in range(len(completions))],
        train_dataset=Dataset.from_list([example]),
    )
    trainer.train()
    return trainer.state.log_history[0]["sampling/sampling_logp_difference/max"]
