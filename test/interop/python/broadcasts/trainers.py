"""
Each function forms a group with the pool at `url`, and broadcasts the checkpoints in `steps`. The trainer's own client,
which is in `package`, makes the calls. The loop around them is ours.
"""

import asyncio
import types
from pathlib import Path
from unittest.mock import MagicMock
from urllib.parse import urlparse

import requests
import torch.distributed as dist
from safetensors.torch import load_file

from .gloo_ranks import LOOPBACK, join_group
from .stand_ins import RayActor, importing, ray, threads

__all__ = ["areal", "miles", "skyrl", "slime_calls", "trl_async", "trl_sync"]


def _tensors(folder):
    return list(load_file(Path(folder, "model.safetensors")).items())


def _buckets(folder):
    tensors = _tensors(folder)
    return [tensors[:5], tensors[5:]]


def _described(tensors, types_as="dtypes"):
    return {
        "names": [name for name, _ in tensors],
        types_as: [str(tensor.dtype).removeprefix("torch.") for _, tensor in tensors],
        "shapes": [list(tensor.shape) for _, tensor in tensors],
    }


def _broadcast(iterator, **_):
    for _name, tensor in iterator:
        dist.broadcast(tensor, 0)


def _during(work, call, *args, **keywords):
    """The engines' side of a collective runs beside the trainer's."""
    future = threads.submit(call, *args, **keywords)
    work()
    future.result()


def _trl(package, name, port):
    """One of TRL's modules, with gloo behind the functions that it takes from vLLM."""
    blank = ["accelerate", "transformers", "vllm", "trl.import_utils"]
    with importing(package, bare=["trl", "trl.generation"], blank=blank) as load:
        module = load(f"trl.generation.{name}")
    vars(module).update(
        get_ip=lambda: LOOPBACK,
        get_open_port=lambda: port,
        open_trainer_endpoint=lambda info: MagicMock(gloo=join_group(info["master_port"], 0, info["world_size"])),
        packed_nccl_broadcast_producer=_broadcast,
    )
    return module


def trl_sync(package, url, port, steps):
    client = _trl(package, "vllm_client", port).VLLMClient(url, group_port=port)
    client.init_communicator("cuda")
    for folder in steps:
        tensors = _tensors(folder)
        client.update_named_params(list(zip(*_described(tensors).values(), strict=True)), iter(tensors))
        client.reset_prefix_cache()


def trl_async(package, url, port, steps):
    module = _trl(package, "weight_transfer", port)
    client = module.WeightTransferClient(module.AsyncVLLMClient(url), _described(_tensors(steps[0]), "dtype_names"))
    client.init_weight_transfer()
    module.logger.warning.assert_not_called()
    for folder in steps:
        client.pause()
        client.send_weights(iter(_tensors(folder)))
        client.resume()


def skyrl(package, url, port, steps):
    parents = ["skyrl", "skyrl.backends", "skyrl.backends.skyrl_train", "skyrl.backends.skyrl_train.weight_sync"]
    with importing(package, bare=parents) as load:
        module = load(f"{parents[-1]}.control_plane")
    client = module.SkyrlWeightSyncClient([url], init_payload_fn=module.nccl_init_payloads)
    size = 1 + requests.get(f"{url}/get_world_size").json()["world_size"]
    info = {"master_address": LOOPBACK, "master_port": port, "rank_offset": 1, "world_size": size, "packed": True}
    _during(lambda: join_group(port, 0, size), client.init_weight_transfer_engine, info)
    for folder in steps:
        tensors = _tensors(folder)
        client.pause_generation()
        client.start_weight_update()
        client.reset_prefix_cache()
        _during(lambda sent=tensors: _broadcast(sent), client.update_weights, _described(tensors, "dtype_names"))
        client.finish_weight_update()
        client.resume_generation()


def areal(package, url, port, steps, engine, ranks):
    """`ranks` is the size in AReaL's own configuration."""
    blank = [
        *["ray", "uvloop", "torchdata", "pybase64", "transformers", "PIL", "hydra", "omegaconf", "colorlog", "lark"],
        *["areal.api.cli_args", "areal.api.alloc_mode", "areal.infra.platforms", "areal.infra.workflow_executor"],
        *["areal.infra.workflow_context", "areal.infra.utils.launcher", "areal.utils"],
    ]
    with importing(package, bare=["areal", "areal.engine", "areal.infra", "areal.infra.utils"], blank=blank) as load:
        load("areal.utils.perf_tracer").trace_perf = lambda *_, **__: lambda function: function
        network = load("areal.utils.network")
        network.format_host_for_url = str
        network.split_hostport = lambda address: address.split(":")
        network.format_hostport = "{}:{}".format
        load("uvloop").run = asyncio.run
        load("areal.infra.platforms").current_platform.communication_backend = "nccl"
        remote = load("areal.infra.remote_inf_engine")
        vars(load("areal.infra")).update(RemoteInfEngine=None, RolloutController=MagicMock, WorkflowExecutor=MagicMock)
        backend = getattr(
            load(f"areal.engine.{engine}_remote"), {"vllm": "VLLMBackend", "sglang": "SGLangBackend"}[engine]
        )()
        structs = load("areal.api.io_struct")
    parallel = types.SimpleNamespace(tp_size=ranks, pp_size=1, world_size=ranks)
    meta = structs.WeightUpdateMeta("xccl", None, types.SimpleNamespace(parallel=parallel), LOOPBACK, port, "group_0")
    client = remote.RemoteInfEngine(MagicMock(request_timeout=120, request_retries=1, pause_grace_period=0), backend)
    client.addresses = [urlparse(url).netloc]
    target = (client.addresses, 120)
    _during(lambda: join_group(port, 0, ranks + 1), remote._init_weights_update_group_remote, backend, meta, *target)
    for folder in steps:
        client.pause_generation()
        for bucket in _buckets(folder):
            specs = [structs.ParamSpec(n, s, d) for n, d, s in zip(*_described(bucket).values(), strict=True)]
            send = remote._update_weights_from_distributed
            _during(lambda sent=bucket: _broadcast(sent), send, backend, meta, specs, *target)
        client.continue_generation()


def miles(package, url, port, steps, ranks):
    """`ranks` is Miles's --rollout-num-gpus-per-engine."""
    sender = "miles.backends.megatron_utils.update_weight.update_weight_from_distributed"
    blank = ["ray", "sglang", "sglang_router", "miles.ray", "miles.utils", "miles.backends.training_utils"]
    blank += ["miles.backends.megatron_utils.lora_utils", f"{sender}.mixin"]
    with importing(package, bare=["miles.backends.megatron_utils"], blank=blank) as load:
        load("miles.ray.ray_actor").RayActor = object
        load(f"{sender}.mixin").DistBucketedWeightUpdateMixin = object
        engine = load("miles.backends.sglang_utils.sglang_engine").SGLangEngine(None, 0)
        module = load(f"{sender}.broadcast")
    module.ray = ray
    module.socket = MagicMock()
    module.socket.socket().__enter__().getsockname = lambda: (LOOPBACK, port)
    module.init_process_group = lambda world_size, **_: join_group(port, 0, world_size)
    vars(engine).update(node_rank=0, server_host=LOOPBACK, server_port=urlparse(url).port)
    expected = {"tp_size": ranks, "dp_size": 1, "pp_size": 1, "ep_size": 1, "nnodes": 1, "enable_memory_saver": False}
    engine._init_external(expected, list(expected))
    actors = [RayActor(engine)]
    args = types.SimpleNamespace(rollout_num_gpus_per_engine=ranks)
    group = module.connect_rollout_engines_from_distributed(args, "miles-pp_0", actors)
    for version, folder in enumerate(steps, 1):
        engine.pause_generation()
        engine.flush_cache()
        for bucket in _buckets(folder):
            ray.get(module.update_weights_from_distributed("miles-pp_0", group, version, actors, bucket))
        engine.post_process_weights(post_process_quantization=True)
        engine.continue_generation()
        assert engine.get_weight_version() == str(version)
    module.disconnect_rollout_engines_from_distributed(args, "miles-pp_0", group, actors)


def slime_calls(package, url, port, steps):
    """slime is not on PyPI, so these calls are ours. It neither begins nor ends an update."""

    def post(route, **body):
        requests.post(f"{url}/{route}", json=body).raise_for_status()

    info = requests.get(f"{url}/server_info").json()
    size = 1 + info["tp_size"] * info["pp_size"]
    group = {"group_name": "slime-pp_0"}
    rendezvous = {"master_address": LOOPBACK, "master_port": port, "rank_offset": 1, "world_size": size, **group}
    _during(lambda: join_group(port, 0, size), post, "init_weights_update_group", backend="nccl", **rendezvous)
    for version, folder in enumerate(steps, 1):
        post("pause_generation")
        requests.get(f"{url}/flush_cache").raise_for_status()
        for bucket in _buckets(folder):
            body = {**_described(bucket), **group, "flush_cache": False, "weight_version": str(version)}
            _during(lambda sent=bucket: _broadcast(sent), post, "update_weights_from_distributed", **body)
        post("continue_generation")
    post("destroy_weights_update_group", **group)
