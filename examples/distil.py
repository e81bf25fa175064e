"""On-policy distillation: the student writes, and moves towards what the teacher would have written there.

See docs/training.md.
"""

import argparse
import itertools
import json
import random
import time

import torch
from peft import LoraConfig, get_peft_model
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import tokenwire

ADAPTER = "student"
PROMPTS_A_STEP = 8
HELD_OUT = 32
TOP_K = 16
ASKS = [
    "Describe the {}.",
    "What is a {}?",
    "Give a fact about the {}.",
    "Where does the {} live?",
    "What does a {} eat?",
]
ANIMALS = """bat bear beaver camel cat cow crab crow deer dog dolphin duck fox frog goat horse lion monkey
moose mouse panda parrot penguin pig rabbit seal shark sheep snake spider tiger wolf"""


def prompts(tokenizer):
    """In a fixed order that mixes them."""
    questions = [ask.format(animal) for ask in ASKS for animal in ANIMALS.split()]
    random.Random(0).shuffle(questions)
    for question in questions:
        messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
        yield tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)


def with_rest(logprobs):
    """Adds all other tokens as one more outcome, so that each row is a distribution."""
    return torch.cat([logprobs, (1 - logprobs.exp().sum(-1, keepdim=True)).clamp(min=1e-6).log()], -1)


def divergence(model, teacher, samples):
    """The mean KL from the student to the teacher, over the student's likeliest tokens at each sampled position."""
    sequences = [sample.prompt_ids + sample.token_ids for sample in samples]
    starts = [len(sample.prompt_ids) for sample in samples]
    # Padding on the right needs no attention mask, since no real token reads it.
    input_ids = pad_sequence([torch.tensor(ids) for ids in sequences], batch_first=True)
    # A token is predicted one position before its own, and prompts need no logits.
    first = min(starts)
    logits = model(input_ids, logits_to_keep=torch.arange(first - 1, input_ids.shape[1] - 1), use_cache=False).logits
    own = [
        row[start - first : len(ids) - first].log_softmax(-1).topk(TOP_K)
        for row, ids, start in zip(logits, sequences, starts, strict=True)
    ]

    scores = teacher.score(sequences, start=starts, candidates=[top.indices for top in own])

    ours = with_rest(torch.cat([top.values for top in own]))
    theirs = with_rest(torch.cat([torch.from_numpy(each.candidate_logprobs) for each in scores]))
    return (ours.exp() * (ours - theirs)).sum(-1).mean()


def distil(student, teacher, name, steps, learning_rate):
    """Yields the KL on prompts that are held out, then that of each step's prompts, and then the first again."""
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=learning_rate)
    known = list(prompts(AutoTokenizer.from_pretrained(name)))
    held_out, source = known[:HELD_OUT], itertools.cycle(known[HELD_OUT:])

    def kl(batch, seed):
        return divergence(model, teacher, student.generate(batch, adapter=ADAPTER, max_tokens=16, seed=seed))

    student.push_adapter(ADAPTER, model)
    yield "held out", torch.no_grad()(kl)(held_out, 0).item()
    for step in range(1, steps + 1):
        loss = kl(list(itertools.islice(source, PROMPTS_A_STEP)), step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        student.push_adapter(ADAPTER, model)
        yield f"step {step}", loss.item()
    yield "held out", torch.no_grad()(kl)(held_out, 0).item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights-root", help="push through the server's --weights-root, and not by upload")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--teacher", default="teacher", help="the name that the server has for the teacher")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the server's first model")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--learning-rate", type=float, default=5e-4)
    args = parser.parse_args()

    start = time.monotonic()
    with (
        tokenwire.Client(args.url, weights_root=args.weights_root) as student,
        tokenwire.Client(args.url, model=args.teacher) as teacher,
    ):
        for prompts_of, kl in distil(student, teacher, args.model, args.steps, args.learning_rate):
            print(
                json.dumps({"prompts": prompts_of, "kl": round(kl, 4), "seconds": round(time.monotonic() - start)}),
                flush=True,
            )


if __name__ == "__main__":
    main()
