"""What transformers' processors make of conversations with images."""

import torch
from transformers import AutoProcessor

from tokenwire.batches import Batch


def _processed(processor, messages):
    return processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def prompts(folder, conversations):
    processor = AutoProcessor.from_pretrained(folder)
    return [_processed(processor, messages)["input_ids"][0].tolist() for messages in conversations]


def compact(folder, messages):
    processor = AutoProcessor.from_pretrained(folder)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor.tokenizer.encode(text, add_special_tokens=False)


def resave(folder, to):
    AutoProcessor.from_pretrained(folder).save_pretrained(to)


def batch_inputs(folder, exports, messages):
    """Compares the last row of a batch with the processor's own reading of its prompt, `messages`."""
    processor = AutoProcessor.from_pretrained(folder)
    batch = Batch.from_exports(
        exports, pad_token_id=0, logprobs_mode="processed", default_reward=0, skip_lost=False, allow_ambiguous=False
    )
    wanted = _processed(processor, messages)
    length = wanted["input_ids"].shape[1]
    rows = slice(-1, None)
    found = {"input_ids": batch.input_ids[rows], "attention_mask": batch.attention_mask[rows]}
    found |= batch.image_inputs(processor, rows)
    return {
        "equal": {
            name: torch.equal(
                found[name][:, :length]
                if name.endswith(("_ids", "attention_mask")) and value.dim() == 2
                else found[name],
                value,
            )
            for name, value in wanted.items()
        },
        "names": sorted(batch.image_inputs(processor)),
        "input_ids": batch.input_ids.tolist(),
        "lengths": batch.attention_mask.sum(1).tolist(),
        "losses": batch.loss_mask.sum(1).tolist(),
        "padding": [
            each[batch.attention_mask == 0].unique().tolist() for each in (batch.turn_index, batch.version_index)
        ],
    }
