"""The parts of TRL's asynchronous GRPO trainer that talk to the server, as they are. Its training step needs a GPU."""

import multiprocessing
import queue
import sys

import accelerate
import aiohttp
import datasets
import peft
import torch
import transformers


def use_packages(folder):
    sys.path.insert(0, folder)
    # TRL's loggers need it.
    accelerate.PartialState(cpu=True)


def configure(url, **settings):
    from trl import AsyncGRPOConfig

    return AsyncGRPOConfig(vllm_server_base_url=url, use_cpu=True, bf16=False, report_to=[], **settings)


async def roll_out(url, model, prompt_ids, settings, lora_name=None, version=0):
    """What the rollout process does as it starts, and then one turn."""
    from trl.trainer.async_grpo_trainer import AsyncRolloutLoop

    loop = AsyncRolloutLoop(
        config=configure(url, **settings),
        model_name=model,
        dataset=datasets.Dataset.from_dict({"prompt": ["unused"]}),
        reward_funcs=[len],
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
        eos_token_ids=[],
        rollout_buffer=queue.Queue(),
        model_version_value=multiprocessing.Value("i", version),
        token_allowance=multiprocessing.Value("d", 0),
        heartbeat_value=multiprocessing.Value("d", 0),
        failed_event=multiprocessing.Event(),
        exception_info_queue=queue.Queue(),
        metrics_queue=queue.Queue(),
        lora_name=lora_name,
    )
    async with aiohttp.ClientSession() as loop.session:
        await loop._check_sampling_replay()
        await loop._init_kv_cap()
        turn = await loop.generate_one_turn(prompt_ids)
    return {"concurrency": loop._kv_cap, "ids": turn.output_ids, "logprobs": turn.output_log_probs}


def policy(model, rank=None):
    base = transformers.AutoModelForCausalLM.from_pretrained(model)
    if not rank:
        return base
    torch.manual_seed(0)
    return peft.get_peft_model(base, peft.LoraConfig(r=rank, target_modules="all-linear", init_lora_weights=False))


def publish_adapter(url, model, rank, name, folder, max_staleness):
    """Returns whether the trainer would send adapters alone to this server."""
    from trl.generation.async_vllm_client import AsyncVLLMClient
    from trl.trainer.async_grpo_trainer import select_adapter_sync

    client, adapted = AsyncVLLMClient(url), policy(model, rank)
    client.wait_for_server_ready()
    chosen = select_adapter_sync(client.get_server_info(), adapted, configure(url, max_staleness=max_staleness))
    adapted.save_pretrained(folder)
    client.load_lora_adapter(name, folder)
    return chosen


def unload_adapter(url, name):
    from trl.generation.async_vllm_client import AsyncVLLMClient

    AsyncVLLMClient(url).unload_lora_adapter(name)


def score(model, prompt_ids, ids, temperature, rank=None):
    logits = policy(model, rank)(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(ids)), ids].tolist()
