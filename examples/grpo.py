"""TRL's GRPOTrainer, sampling through Tokenwire. See docs/training.md.

The task is to add two digits within 12 tokens, which the untrained model spends on a preamble.
"""

import argparse
import itertools
import re
import tempfile

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from tokenwire.trl import use_tokenwire


def question(a, b):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": f"What is {a} + {b}?"}]
    return {"prompt": messages, "answer": a + b}


def right_sum(completions, answer, **_):
    """1 if the last number is right, and 0.1 for any other number."""
    numbers = [re.findall(r"[0-9]+", completion[0]["content"]) for completion in completions]
    return [
        (1.0 if int(found[-1]) == right else 0.1) if found else 0.0
        for found, right in zip(numbers, answer, strict=True)
    ]


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights-root", help="push through the server's --weights-root, and not by upload")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=14)
    parser.add_argument("--learning-rate", type=float, default=1e-5)
    parser.add_argument("--lora", action="store_true", help="train an adapter; the server needs --enable-lora")
    args = parser.parse_args(argv)

    use_tokenwire(args.weights_root)

    config = GRPOConfig(
        output_dir=f"{args.weights_root or tempfile.gettempdir()}/trl",
        use_vllm=True,
        vllm_mode="server",
        vllm_server_base_url=args.url,
        max_steps=args.steps,
        learning_rate=args.learning_rate,
        lr_scheduler_type="constant",
        per_device_train_batch_size=24,
        num_generations=8,
        max_completion_length=12,
        model_init_kwargs={"dtype": "float32"},
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
    )
    trainer = GRPOTrainer(
        model=args.model,
        args=config,
        reward_funcs=right_sum,
        train_dataset=Dataset.from_list([question(a, b) for a, b in itertools.product(range(1, 10), repeat=2)]),
        peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear") if args.lora else None,
    )
    trainer.train()
    return trainer


if __name__ == "__main__":
    main()
