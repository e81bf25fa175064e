"""TRL's trainers. The logprob gaps are TRL's own metric: its forward pass against what the server returned."""

import importlib.util

import grpo
import torch
import trl
from datasets import Dataset
from peft import LoraConfig

import tokenwire
from tokenwire.trl import use_tokenwire

from .ranks import on_two_ranks
from .reference import changed, loaded, logprobs

IDS = list(range(20, 40))


def _report(trainer, server, model, adapter):
    steps = [entry for entry in trainer.state.log_history if "reward" in entry]
    # TRL pushes before it samples, so the last step's weights have not gone yet.
    trainer.vllm_generation.sync_weights()
    return {
        "gaps": [step.get("sampling/sampling_logp_difference/max") for step in steps],
        "found": tokenwire.Client(**server).score([IDS], adapter=adapter)[0],
        "wanted": logprobs(trainer.model.eval(), IDS),
        "untrained": logprobs(loaded(model), IDS),
        "has_vllm": importlib.util.find_spec("vllm") is not None,
    }


def grpo_example(server, model, lora):
    flags = ["--url", server["url"], "--weights-root", server["weights_root"], "--model", model]
    trainer = grpo.main([*flags, "--steps", "3", "--learning-rate", "0.01", *(["--lora"] if lora else [])])
    return _report(trainer, server, model, "trl" if lora else None)


def _trainer(server, model, kind, peft_config=None, tools=None, **settings):
    config = getattr(trl, f"{kind}Config")(
        output_dir=f"{server['weights_root']}/trl",
        use_vllm=True,
        vllm_server_base_url=server["url"],
        learning_rate=0.01,
        per_device_train_batch_size=6,
        # On two ranks, one group lies on both.
        num_generations=4 if torch.distributed.is_initialized() else 3,
        use_cpu=True,
        bf16=False,
        logging_steps=1,
        save_strategy="no",
        **{"vllm_mode": "server", "max_steps": 2, "temperature": 0.7, "max_completion_length": 8, **settings},
    )
    prompts = [f"Count to {'ten and ' * index}one" for index in range(8)]
    # Tools need messages.
    prompts = [[{"role": "user", "content": prompt}] for prompt in prompts] if tools else prompts
    return getattr(trl, f"{kind}Trainer")(
        model=model,
        args=config,
        reward_funcs=lambda completion_ids, **_: [float(ids[0]) for ids in completion_ids],
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        peft_config=peft_config,
        **({"tools": tools} if tools else {}),
    )


def train_merged(server, model, kind):
    use_tokenwire(server["weights_root"], adapter=None)
    trainer = _trainer(server, model, kind, LoraConfig(target_modules="all-linear"))
    trainer.train()
    return _report(trainer, server, model, None)


def train_on_ranks(server, model):
    return on_two_ranks(train_merged, server, model, "GRPO")


def trl_step(server, model, settings):
    """One step. TRL's own ratios, and what went into its loss, with what transformers gives for those tokens."""
    use_tokenwire(server["weights_root"])
    trainer = _trainer(server, model, "GRPO", max_steps=1, **settings)
    batches = []
    compute_loss = trainer.compute_loss

    def recording(model, inputs, **options):
        batches.append(inputs)
        return compute_loss(model, inputs, **options)

    trainer.compute_loss = recording
    trainer.train()
    [batch], untrained = batches, loaded(model)
    rows = []
    for index, real in enumerate(batch["completion_mask"].bool()):
        prompt = batch["prompt_ids"][index, batch["prompt_mask"][index].bool()].tolist()
        ids = batch["completion_ids"][index, real].tolist()
        rows.append(
            {
                "ids": ids,
                "loss_mask": batch.get("tool_mask", batch["completion_mask"])[index, real].tolist(),
                "found": batch["sampling_per_token_logps"][index, real].tolist(),
                "wanted": logprobs(untrained, prompt + ids, len(prompt), trainer.temperature),
            }
        )
    ratios = [trainer.state.log_history[0][f"sampling/raw_importance_sampling_ratio/{end}"] for end in ("min", "max")]
    return {"ratios": ratios, "rows": rows}


def trl_refusals(server, model):
    use_tokenwire(server["weights_root"])
    messages = []
    try:
        _trainer(server, model, "GRPO", vllm_mode="colocate")
    except ValueError as error:
        messages.append(str(error))
    for index, peft_config in enumerate([None, LoraConfig(target_modules="all-linear")]):
        generation = _trainer(server, model, "GRPO", peft_config).vllm_generation
        generation.sync_weights()
        tokenwire.Client(**server).push_weights(changed(model, 90), version=f"stranger-{index}")
        try:
            generation.generate([IDS], None, 1)
        except tokenwire.TokenwireError as error:
            messages.append(str(error))
    for adapter in ("trl", None):
        use_tokenwire(server["weights_root"], adapter=adapter)
        generation = _trainer(server, model, "GRPO", LoraConfig(target_modules="all-linear")).vllm_generation
        generation.sync_weights()
        # What the model computes is then no longer what its tensors say.
        generation.model.get_output_embeddings().register_forward_hook(lambda _, __, logits: 2 * logits)
        try:
            generation.sync_weights()
        except tokenwire.ServerError as error:
            messages.append(str(error))
    return messages
