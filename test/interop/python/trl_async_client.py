"""The parts of TRL's asynchronous GRPO trainer that talk to the server, as they are. Its training step needs a GPU."""

import multiprocessing
import queue
import sys

import accelerate
import aiohttp
import datasets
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


def score(model, prompt_ids, ids, temperature):
    return logprobs_of(transformers.AutoModelForCausalLM.from_pretrained(model), prompt_ids, ids, temperature)


def logprobs_of(policy, prompt_ids, ids, temperature):
    import torch

    logits = policy(torch.tensor([prompt_ids + ids])).logits[0, len(prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(ids)), ids].tolist()
