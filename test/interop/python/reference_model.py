"""What transformers computes, in float32."""

import functools

import torch
import transformers

torch.set_grad_enabled(False)


@functools.lru_cache(maxsize=1)
def load(model):
    return transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)


def save_again(model, folder, dtype):
    """Saves a checkpoint as a trainer would, in shards."""
    copy = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    copy.save_pretrained(folder, max_shard_size="100KB")
    transformers.AutoTokenizer.from_pretrained(model).save_pretrained(folder)


def greedy(model, prompt_ids, max_tokens):
    ids = torch.tensor([prompt_ids])
    output = load(model).generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=max_tokens)
    return output[0, len(prompt_ids) :].tolist()


def score(model, ids, start=1, sampling=None, temperature=1):
    """For each token from `start` on: its logprob, and the logprobs of the 5 best tokens there."""
    tokens = torch.tensor([ids])
    logits = load(model)(tokens, logits_to_keep=len(ids) - start + 1).logits[0] / temperature
    processors = logits_processors(**sampling) if sampling else transformers.LogitsProcessorList()
    scores = []
    for position, row in zip(range(start, len(ids)), logits, strict=False):
        logprobs = processors(tokens[:, :position], row[None])[0].log_softmax(-1)
        top = [logprob for logprob in logprobs.topk(5).values.tolist() if logprob > -torch.inf]
        scores.append({"logprob": logprobs[ids[position]].item(), "top": top})
    return scores


def logits_processors(repetition_penalty, temperature, min_p, top_k, top_p):
    return transformers.LogitsProcessorList(
        [
            transformers.RepetitionPenaltyLogitsProcessor(repetition_penalty),
            transformers.TemperatureLogitsWarper(temperature),
            transformers.MinPLogitsWarper(min_p),
            transformers.TopKLogitsWarper(top_k),
            transformers.TopPLogitsWarper(top_p),
        ]
    )
