"""`tokenwire.replay` on transformers alone, against each family's routing written out by hand."""

import contextlib
import copy

import torch
from peft import LoraConfig, get_peft_model
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import AutoConfig, AutoModelForCausalLM

import tokenwire
from tokenwire import replay

LAYERS, EXPERTS, K = 3, 8, 2
SHAPE = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": LAYERS, "pad_token_id": 0}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.3, "num_experts_per_tok": K}
QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": 8, "head_dim": 8}
LINEAR = {f"linear_{name}": 4 for name in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
LATENT = dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 4)
GROUPS = {"topk_method": "group_limited_greedy", "n_group": 4, "topk_group": 1, "n_routed_experts": EXPERTS}
CONFIGS = {
    "granitemoe": {"num_local_experts": EXPERTS},
    "qwen3_moe": {**QWEN, "mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen3_5_moe_text": {
        **QWEN,
        **LINEAR,
        "shared_expert_intermediate_size": 8,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    },
    "deepseek_v2": {**LATENT, **GROUPS, "moe_intermediate_size": 8, "first_k_dense_replace": 1},
    "phimoe": {"num_local_experts": EXPERTS},
    "llama": {},
}
NORMALIZED = ("granitemoe", "qwen3_5_moe_text")


def _model(family):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **SHAPE, **HEADS, **CONFIGS[family]))
    for _, router in _routers(model):
        torch.nn.init.normal_(router.weight)
    return model.train()


def _routers(model):
    named = [(name, module) for name, module in model.named_modules() if type(module).__name__.endswith("Router")]
    return [(int(name.split("layers.")[1].split(".")[0]), module) for name, module in named]


def _inputs(seed):
    """One row is padded on the left and one on the right. Nothing is known of padding and of the last tokens."""
    torch.manual_seed(seed)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0]])
    routes = torch.rand(2, 6, LAYERS, EXPERTS).argsort()[..., :K].short()
    routes[mask.roll(-1, 1) * mask == 0] = -1
    return torch.randint(1, 50, (2, 6)), mask, routes


def _loss(model, ids, mask):
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits
    return (logits.log_softmax(-1).gather(-1, ids.roll(-1, 1)[..., None])[..., 0] * mask).sum()


@contextlib.contextmanager
def _by_hand(model, family, routes):
    def route(layer):
        def hook(_, __, output):
            logits, _, own = output
            given = routes[:, :, layer].flatten(0, 1).long()
            chosen = torch.where(given < 0, own, given)
            weights = logits.softmax(-1).gather(-1, chosen)
            return logits, weights / weights.sum(-1, keepdim=True) if family in NORMALIZED else weights, chosen

        return hook

    with contextlib.ExitStack() as hooks:
        for layer, router in _routers(model):
            hooks.enter_context(router.register_forward_hook(route(layer)))
        yield


def _gradients(model):
    trained = [(name, weight.grad) for name, weight in model.named_parameters() if weight.requires_grad]
    routers = [grad.flatten() for name, grad in trained if ".gate." in name or ".router." in name]
    return torch.cat([grad.flatten() for _, grad in trained]), torch.cat(routers)


def replayed_training(family, setup):
    """Two batches share one backward pass, which comes after their replays and inside that of a third."""
    model = _model(family)
    if "peft" in setup:
        routers = [f"{name}.weight" for name, _ in model.named_modules() if name.endswith((".gate", ".router"))]
        config = LoraConfig(target_modules=["o_proj"], target_parameters=routers, init_lora_weights=False)
        model = get_peft_model(model, config)
    reference = copy.deepcopy(model)
    if "checkpoints" in setup:
        model.activation_checkpointing_enable({"use_reentrant": "reentrant" in setup})
    if "wrappers" in setup:
        model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    found, wanted = [], []
    for ids, mask, routes in map(_inputs, (1, 2)):
        with replay.use_experts(model, routes):
            found.append(_loss(model, ids, mask))
        with _by_hand(reference, family, routes):
            wanted.append(_loss(reference, ids, mask))
    with replay.use_experts(model, _inputs(3)[2][:1]):
        sum(found).backward()
    sum(wanted).backward()
    (gradient, _), (wanted_gradient, of_routers) = _gradients(model), _gradients(reference)
    return {
        "found": [loss.item() for loss in [*found, _loss(model, ids, mask)]],
        "wanted": [loss.item() for loss in [*wanted, _loss(reference, ids, mask)]],
        "gradient_gap": ((gradient - wanted_gradient).norm() / wanted_gradient.norm()).item(),
        "router_gradient": of_routers.norm().item(),
    }


def replay_refusals():
    ids, mask, routes = _inputs(1)
    granite, messages = _model("granitemoe"), {}
    for name, model, given in [
        ("dense", _model("llama"), routes),
        ("no_topk", _model("phimoe"), routes),
        ("layers", granite, routes[:, :, 1:]),
        ("k", granite, routes[..., 1:]),
        ("expert", granite, routes + 1),
        ("positions", granite, routes[:, 1:]),
        ("transposed", granite, routes.transpose(0, 1)),
    ]:
        try:
            with replay.use_experts(model, given):
                _loss(model, ids, mask)
        except (tokenwire.TokenwireError, ValueError) as error:
            messages[name] = str(error)
    return messages


def masked_logprobs(seed):
    """Random masks, empty ones included, against a softmax over logits that are -inf outside them."""
    torch.manual_seed(seed)
    logits = (30 * torch.randn(3, 7, 20)).requires_grad_()
    ids, temperatures = torch.randint(20, (3, 7)), 0.5 + torch.rand(3, 7)
    kept = (torch.rand(3, 7, 20) < torch.rand(3, 7, 1)).scatter(-1, ids[..., None], True)
    sampled = (torch.rand(3, 7) < 0.8) & (torch.arange(7) > 0)
    lists = [[mask.nonzero()[:, 0].tolist() for mask in row] for row in kept & sampled[..., None]]
    rows = [2, 0]
    found = replay.token_logprobs(logits[rows], ids[rows], temperatures[rows], replay.Masks.from_lists(lists)[rows])
    among = (logits.roll(1, 1) / temperatures[..., None]).masked_fill(~kept, -torch.inf).log_softmax(-1)
    wanted = (among.gather(-1, ids[..., None])[..., 0] * sampled)[rows]
    return {
        name: [*values.flatten().tolist(), *torch.autograd.grad(values.sum(), logits)[0].flatten().tolist()]
        for name, values in {"found": found, "wanted": wanted}.items()
    }
