"""verl's own managers, clients and workers' methods, driving the plug-in.

No Ray cluster is started, since one probes cloud metadata addresses: actors are objects in this process. verl's
training engines need a GPU, so a stand-in hands over a transformers model's tensors.
"""

import asyncio
import inspect
import pickle
import types
from unittest import mock

import httpx2
import ray
import verl
from hydra import compose, initialize_config_dir
from peft import get_peft_model_state_dict
from verl.checkpoint_engine import CheckpointEngineManager, CheckpointEngineRegistry, CheckpointEngineWorker
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.fsdp_utils import replace_lora_wrapper
from verl.workers import engine_workers
from verl.workers.rollout import get_rollout_class
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerManager

import tokenwire

from .reference import changed, logprobs

PROMPT = list(range(20, 30))


class _LocalActorClass:
    def __init__(self, cls):
        self.cls = cls

    def options(self, **_):
        return self

    def remote(self, *args, **kwargs):
        # Ray would send the class and its arguments to another process.
        cls, args = pickle.loads(pickle.dumps((self.cls, args)))
        return _LocalActor(cls(*args, **kwargs))


class _LocalActor:
    def __init__(self, instance):
        self.instance = instance

    def __getattr__(self, name):
        async def run(*args, **kwargs):
            result = getattr(self.instance, name)(*args, **kwargs)
            return await result if inspect.isawaitable(result) else result

        return types.SimpleNamespace(remote=lambda *args, **kwargs: asyncio.ensure_future(run(*args, **kwargs)))


def _config(server, model, *overrides):
    """verl's default config under the flags of docs/trainers.md."""
    rollout = "actor_rollout_ref.rollout"
    flags = [
        f"actor_rollout_ref.model.path={model}",
        f"{rollout}.name=tokenwire",
        f"+{rollout}.engine_kwargs.tokenwire.url={server['url']}",
        f"{rollout}.tensor_model_parallel_size=1",
        "data.max_prompt_length=12",
        "data.max_response_length=6",
    ]
    with initialize_config_dir(f"{verl.__path__[0]}/trainer/config", version_base=None):
        return compose("ppo_trainer", [*flags, *overrides])


def _engine(source):
    """Names the tensors as verl's FSDP engine does."""

    def get_per_tensor_param(base_sync_done=False, **_):
        if not hasattr(source, "peft_config"):
            return iter(source.state_dict().items()), None
        config = source.peft_config["default"]
        if base_sync_done:
            return get_peft_model_state_dict(source).items(), config.to_dict()
        base = {name.replace(".base_layer", ""): value for name, value in source.get_base_model().state_dict().items()}
        named = ((replace_lora_wrapper(name, config), value) for name, value in base.items() if "lora_" not in name)
        return named, config.to_dict()

    return types.SimpleNamespace(get_per_tensor_param=get_per_tensor_param, is_param_offload_enabled=False)


async def _update(config, source, step):
    """ActorRolloutRefWorker.update_weights, less its calls to the GPU."""
    settings = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    backend = settings.checkpoint_engine.backend
    options = settings.checkpoint_engine.engine_kwargs.get(backend, {})
    worker = types.SimpleNamespace(
        config=config.actor_rollout_ref,
        actor=types.SimpleNamespace(engine=_engine(source)),
        rollout=get_rollout_class(settings.name, settings.mode)(config=settings, model_config=None, device_mesh=None),
        checkpoint_engine=CheckpointEngineRegistry.new(backend, is_master=True, bucket_size=1, **options),
        base_sync_done="dummy" not in settings.load_format,
        layered_summon=False,
        peft_merge=False,
    )
    gpu = dict.fromkeys(["set_expandable_segments", "get_torch_device", "log_gpu_memory_usage"], mock.DEFAULT)
    with mock.patch.multiple(engine_workers, **gpu), mock.patch("torch.distributed.barrier"):
        await inspect.unwrap(engine_workers.ActorRolloutRefWorker.update_weights)(worker, step)
    return worker


async def _managers(config):
    workers = types.SimpleNamespace(world_size=2, workers=[None, None])
    with mock.patch.object(ray, "remote", _LocalActorClass):
        servers = await LLMServerManager.create(config, worker_group=workers)
    settings = omega_conf_to_dataclass(config.actor_rollout_ref.rollout.checkpoint_engine)
    return servers, CheckpointEngineManager(settings, workers, servers.get_replicas())


async def _sample(client, prompt=PROMPT, **sampling):
    # The keys are those that verl's agent loop sends.
    defaults = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "repetition_penalty": 1.2, "logprobs": True}
    return await client.generate(
        "episode", prompt_ids=prompt, sampling_params=defaults | {"ignore_eos": True} | sampling
    )


def _report(output, source):
    return output.model_dump() | {"wanted": logprobs(source, PROMPT + output.token_ids, len(PROMPT), 0.8)}


def _state(server, route):
    return httpx2.get(f"{server['url']}/{route}", headers={"Authorization": f"Bearer {server['key']}"}).json()[route]


async def verl_step(server, model, lora):
    """A step of the default trainer: sleep, update, sample."""
    config = _config(server, model, f"actor_rollout_ref.model.lora_rank={4 if lora else 0}")
    servers, checkpoints = await _managers(config)
    source = changed(model, 110 + lora, lora)
    await checkpoints.sleep_replicas()
    asleep = [_state(server, "is_sleeping")]
    await _update(config, source, 7)
    asleep.append(_state(server, "is_sleeping"))
    client = servers.get_client()
    report = _report(await _sample(client), source)
    lengths = [
        len((await _sample(client, list(range(20, 35)))).token_ids),
        len((await _sample(client, max_tokens=2)).token_ids),
    ]
    return report | {"asleep": asleep, "lengths": lengths, "addresses": servers.get_addresses()}


async def verl_stranger(server, model):
    servers, _ = await _managers(_config(server, model))
    tokenwire.Client(**server).push_weights(changed(model, 130), version="stranger")
    await _sample(servers.get_client())


async def verl_interrupted(server, model):
    """A request that meets an update through the checkpoint engine, as in the asynchronous trainers."""
    engine = "actor_rollout_ref.rollout.checkpoint_engine"
    options = [f"+{engine}.engine_kwargs.tokenwire.{name}={server[name]}" for name in ("url", "weights_root")]
    config = _config(server, model, f"{engine}.backend=tokenwire", *options)
    servers, checkpoints = await _managers(config)
    source = changed(model, 120)

    await checkpoints.abort_replicas(reject_request=True)
    paused = _state(server, "is_paused")
    rejected = await _sample(servers.get_client())
    waiting = asyncio.ensure_future(_sample(servers.get_client(FullyAsyncLLMServerClient)))
    await checkpoints.release_kv_cache_replicas()
    worker = await _update(config, source, 8)
    receiver = types.SimpleNamespace(checkpoint_engine=worker.checkpoint_engine, server_adapter=worker.rollout)
    await inspect.unwrap(CheckpointEngineWorker.update_weights)(receiver, 8)
    await checkpoints.resume_kv_cache_replicas()
    await checkpoints.resume_generation_replicas()
    return _report(await waiting, source) | {"paused": paused, "rejected": rejected.model_dump()}
