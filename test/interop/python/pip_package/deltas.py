"""Pushes by delta: this package's, and SkyRL's with its own publisher and client."""

import sys
import types
from unittest import mock

import requests
import torch

import tokenwire
from broadcasts.stand_ins import importing
from tokenwire import models, uploads

from .client import failure
from .reference import changed, loaded, logprobs

IDS = list(range(20, 40))


@torch.no_grad()
def _step(model):
    """Moves one weight in a hundred, in all but the norms."""
    for weight in model.parameters():
        if weight.ndim > 1:
            weight += 0.5 * torch.randn_like(weight) * (torch.rand_like(weight) < 0.01)


def pushes_by_delta(server, model):
    """For each case, the files that were sent, and whether a whole push has the same bits."""
    server = server | {"weights_root": None}
    client, stranger = tokenwire.Client(**server, guard=False), tokenwire.Client(**server)
    policy = changed(model, 300)
    put = uploads._put

    def push(tensors=None, **options):
        tensors, sent = tensors or list(models.base_tensors(policy).items()), []

        def noted(calls, path, **keywords):
            sent.append([path.rsplit("/")[-1], len(keywords["content"])])
            return put(calls, path, **keywords)

        with mock.patch.object(uploads, "_put", noted):
            label = client.push_weights(iter(tensors), **options)
        # The same files under the same label change nothing, and others are refused.
        same = stranger.push_weights(tensors, version=label, delta=False) == label
        return {"sent": sent, "same": same}

    def stepped(**options):
        _step(policy)
        return push(**options)

    cases = {"first": push(), "step": stepped(), "no step": push(), "next step": stepped()}
    cases["scores"] = {"found": client.score([IDS])[0], "wanted": logprobs(policy, IDS)}

    stranger.push_weights(changed(model, 301), version="stranger")
    cases["after another's push"] = stepped(version="mine")
    # Only tensors that the delta leaves alone tell these weights from the client's last.
    tensors = models.base_tensors(policy)
    stranger.push_weights(tensors | {"model.norm.weight": 2 * tensors["model.norm.weight"]})
    headers = {"Authorization": f"Bearer {server['key']}"}
    requests.post(f"{server['url']}/update_weight_version", json={"new_version": "mine"}, headers=headers)
    cases["under its label"] = stepped()

    *most, (name, last) = tensors.items()
    cases["another type"] = push([*most, (name, last.bfloat16())])
    try:
        client.push_weights(iter(most))
    except tokenwire.ServerError as error:
        cases["fewer tensors"] = failure(error)
    cases["after a failure"] = stepped()
    cases["turned off"] = stepped(delta=False)
    with mock.patch("shutil.disk_usage", return_value=types.SimpleNamespace(free=20_000)):
        push()
        cases["no room"] = stepped()
    push()
    policy = changed(model, 302)
    cases["all changed"], cases["after that"] = push(), stepped()
    return cases


def skyrl_deltas(package, url, model, folder):
    """Three rounds of SkyRL's engine, of which the first changes nothing. It starts from the checkpoint in `model`."""
    parents = ["skyrl", "skyrl.backends", "skyrl.backends.skyrl_train", "skyrl.backends.skyrl_train.weight_sync"]
    sync = parents[-1]
    with importing(package, bare=[*parents, f"{sync}.delta"], blank=["vllm", f"{sync}.weight_senders"]) as load:
        vllm = load("vllm.distributed.weight_transfer.base")
        vllm.TrainerWeightTransferEngine, vllm.TrainerInitInfo = _Engine, object
        load(f"{sync}.weight_senders").SkyrlTrainerCapabilities = type("Capabilities", (), {"skyrl_draft_source": None})
        trainer, control = load(f"{sync}.delta.trainer"), load(f"{sync}.control_plane")
    # The other trainers in this process must not find the stand-ins.
    for name in [name for name in sys.modules if name.split(".")[0] == "vllm"]:
        del sys.modules[name]
    policy = loaded(model)
    info = trainer.DeltaTrainerInitInfo(model, f"{folder}/sync", "/on/the/engine", f"{folder}/staging", 1e-5)
    info.is_sender = True
    source = types.SimpleNamespace(iter_full=lambda: policy.state_dict().items())
    client = control.SkyrlWeightSyncClient([url])
    engine = trainer.DeltaTrainerWeightTransferEngine.trainer_init(info, client=client, source=source)
    engine.skyrl_set_reset_prefix_cache(True)
    rounds = []
    for _ in range(3):
        engine.send_weights()
        rounds.append({"found": tokenwire.Client(url).score([IDS])[0], "wanted": logprobs(policy, IDS)})
        _step(policy)
    return rounds


class _Engine:
    """What SkyRL's engine uses of vLLM's."""

    def __init__(self, **parts):
        vars(self).update(parts)

    def __class_getitem__(cls, _):
        return cls
