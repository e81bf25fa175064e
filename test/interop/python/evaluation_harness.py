"""lm-eval's `local-completions` model, which here tokenizes through the server too."""

import datasets
import lm_eval


def evaluate(url, model, documents, **task):
    """Runs one task over the documents, and returns the model's answers for each."""
    dataset = datasets.DatasetDict(test=datasets.Dataset.from_list(documents))
    results = lm_eval.simple_evaluate(
        model="local-completions",
        model_args={
            "model": model,
            "base_url": f"{url}/v1/completions",
            "tokenizer_backend": "remote",
            "batch_size": 2,
        },
        tasks=[{"task": "local", "custom_dataset": lambda **_: dataset, "test_split": "test", **task}],
        task_manager=lm_eval.tasks.TaskManager(include_defaults=False),
        bootstrap_iters=0,
    )
    return [sample["filtered_resps"] for sample in results["samples"]["local"]]
