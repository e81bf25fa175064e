"""The parts of TRL's asynchronous GRPO trainer that talk to the server. Its training step needs a GPU."""

import multiprocessing
import pickle
import queue
import types

import accelerate
import aiohttp
import datasets
import transformers
import trl
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer import async_grpo_trainer

import tokenwire
from tokenwire.trl import use_tokenwire

from .reference import adapted, changed, loaded, logprobs

PROMPT = [5, 6, 7]
IDS = list(range(20, 40))


def _configure(server, **settings):
    # TRL's loggers need it.
    accelerate.PartialState(cpu=True)
    return trl.AsyncGRPOConfig(vllm_server_base_url=server["url"], use_cpu=True, bf16=False, report_to=[], **settings)


def _control(server, plugged):
    if not plugged:
        return AsyncVLLMClient(server["url"])
    use_tokenwire()
    return async_grpo_trainer.AsyncVLLMClient(server["url"], 60)


def _loop_class(config, plugged):
    """What the rollout process is sent."""
    if not plugged:
        return async_grpo_trainer.AsyncRolloutLoop
    worker = async_grpo_trainer.AsyncRolloutWorker(config, loop_cls=trl.AsyncGRPOTrainer.loop_cls)
    return pickle.loads(pickle.dumps(worker._loop_cls))


async def async_roll_out(server, model, plugged, settings, rank=None):
    """What the rollout process does as it starts, and then one turn, under version 1 of the adapter of this rank."""
    if plugged:
        use_tokenwire()
    config = _configure(server, **settings)
    loop = _loop_class(config, plugged)(
        config=config,
        model_name=model,
        dataset=datasets.Dataset.from_dict({"prompt": ["unused"]}),
        reward_funcs=[len],
        processing_class=transformers.AutoTokenizer.from_pretrained(model),
        eos_token_ids=[],
        rollout_buffer=queue.Queue(),
        model_version_value=multiprocessing.Value("i", 1),
        token_allowance=multiprocessing.Value("d", 0),
        heartbeat_value=multiprocessing.Value("d", 0),
        failed_event=multiprocessing.Event(),
        exception_info_queue=queue.Queue(),
        metrics_queue=queue.Queue(),
        lora_name=rank and "policy",
    )
    async with aiohttp.ClientSession() as loop.session:
        await loop._check_sampling_replay()
        await loop._init_kv_cap()
        turn = await loop.generate_one_turn(PROMPT)
    policy = adapted(model, rank) if rank else loaded(model)
    wanted = logprobs(policy, PROMPT + turn.output_ids, len(PROMPT), config.temperature)
    return {"concurrency": loop._kv_cap, "found": turn.output_log_probs, "wanted": wanted}


def async_publish_adapter(server, model, plugged, rank, max_staleness):
    """Returns whether the trainer would send adapters alone to this server."""
    client, policy = _control(server, plugged), adapted(model, rank)
    client.wait_for_server_ready()
    config = _configure(server, max_staleness=max_staleness)
    chosen = async_grpo_trainer.select_adapter_sync(client.get_server_info(), policy, config)
    folder = f"{server['weights_root']}/policy"
    policy.save_pretrained(folder)
    client.pause()
    client.load_lora_adapter("policy-v1", folder)
    client.resume()
    return chosen


def async_unload_adapters(server, plugged):
    for name in ("policy-v0", "policy-v1"):
        _control(server, plugged).unload_lora_adapter(name)


def async_trainer_sync(server, model):
    """The trainer's own sync of full weights."""
    control = _control(server, plugged=True)
    transfer = async_grpo_trainer.WeightTransferClient(vllm_client=control, weight_update_info={}, compute_dtype=None)
    source = changed(model, 100, lora=True)
    accelerator = accelerate.Accelerator(cpu=True)
    trainer = types.SimpleNamespace(
        model=source, accelerator=accelerator, weight_transfer=transfer, model_version=0, rollout_worker=None
    )
    trainer._streaming_iter = lambda: trl.AsyncGRPOTrainer._streaming_iter(trainer)
    transfer.init_weight_transfer()
    trl.AsyncGRPOTrainer._sync_weight_merged(trainer, 0)
    transfer.destroy()
    return {"found": tokenwire.Client(**server).score([IDS])[0], "wanted": logprobs(source, IDS)}
