"""Saves a checkpoint again, in the ways that trainers do."""

import json
import sys
from pathlib import Path


def use_packages(folder):
    """Puts another folder of packages first. Call it before anything else."""
    sys.path.insert(0, folder)


def with_added_tokens(model, folder):
    import transformers

    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    tokenizer.add_tokens([transformers.AddedToken("<search>", lstrip=True)])
    tokenizer.add_special_tokens({"pad_token": "<pad>", "additional_special_tokens": ["<tool>"]})
    tokenizer.chat_template = {"default": tokenizer.chat_template, "tool_use": "{{ pad_token }}{{ tools | tojson }}"}
    tokenizer(["a", "b c"], padding="max_length", truncation=True, max_length=4)
    tokenizer.save_pretrained(folder)
    transformers.AutoModelForCausalLM.from_pretrained(model).save_pretrained(folder)
    return transformers.__version__


def with_wrappers(model, folder):
    import safetensors.torch
    import torch
    import transformers

    network = transformers.AutoModelForCausalLM.from_pretrained(model)
    network.v_head = torch.nn.Linear(network.config.hidden_size, 1)
    network.config.update({"architectures": ["FSDPLlamaForCausalLM"], "clip": float("inf")})
    Path(folder, "config.json").write_text(json.dumps(network.config.to_dict()))
    safetensors.torch.save_file(torch.compile(network).state_dict(), f"{folder}/model.safetensors")
    transformers.PreTrainedTokenizerFast.from_pretrained(model).save_pretrained(folder)


def with_peft(model, folder):
    import peft
    import transformers

    settings = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    network = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), settings)
    network.save_pretrained(f"{folder}/adapter")
    network.get_base_model().save_pretrained(f"{folder}/unmerged")
    network.merge_and_unload().save_pretrained(f"{folder}/merged")
    transformers.PreTrainedTokenizerFast.from_pretrained(model).save_pretrained(f"{folder}/merged")


def with_trl(model, folder):
    import datasets
    import trl

    settings = trl.SFTConfig(output_dir=folder, max_steps=1, use_cpu=True, bf16=False, report_to="none", save_steps=1)
    texts = datasets.Dataset.from_dict({"text": ["Good morning world"] * 2})
    trl.SFTTrainer(model=model, args=settings, train_dataset=texts).train()


def with_auto_tokenizer(model, folder):
    """Saves all but the weights."""
    import transformers

    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)
    transformers.AutoConfig.from_pretrained(model).save_pretrained(folder)
    transformers.GenerationConfig.from_pretrained(model).save_pretrained(folder)
    return transformers.__version__
