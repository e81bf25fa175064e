"""A teacher's scores against transformers, and the example that distils."""

import distil
import httpx2
import openai
import torch

import tokenwire

from .reference import adapted, changed, loaded


@torch.no_grad()
def teacher_scores(server, model, rank):
    """The long sequence takes several steps to score, and its candidates are a tensor. The short one's are ragged."""
    client, teacher = tokenwire.Client(**server), adapted(model, rank) if rank else loaded(model)
    label = client.push_adapter("teacher", teacher, version="wise") if rank else None
    torch.manual_seed(0)
    sequences, starts = [torch.randint(3, 400, (length,)) for length in (700, 4)], [5, 2]
    candidates = [torch.randint(400, (695, 3)), [[9], [8, 7]]]
    scores = client.score(sequences, start=starts, adapter=label and "teacher", top_k=4, candidates=candidates)
    if rank:
        client.unload_adapter("teacher")
    found, wanted = [], []
    for ids, start, listed, result in zip(sequences, starts, candidates, scores, strict=True):
        rows = teacher(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
        for at, row in enumerate(rows):
            given = result.candidate_logprobs[at, : len(listed[at])]
            found += [result[at], *result.top_logprobs[at], *row[result.top_ids[at]], *given]
            wanted += [row[ids[start + at]], *row.topk(4).values, *row.topk(4).values, *row[listed[at]]]
    return {
        "found": list(map(float, found)),
        "wanted": list(map(float, wanted)),
        "labels": [[result.version, result.base_version] for result in scores],
        "padding": str(scores[1].candidate_logprobs[0, 1]),
    }


def distil_example(server, model, teacher):
    """The KLs that it reports, and what transformers gives for the samples of the first."""
    student, batches = tokenwire.Client(**server), []
    generate = student.generate
    student.generate = lambda *args, **options: batches.append(generate(*args, **options)) or batches[-1]
    losses = [kl for _, kl in distil.distil(student, tokenwire.Client(server["url"], model="large"), model, 4, 0.01)]
    student.unload_adapter(distil.ADAPTER)
    pair, divergences = [loaded(model), loaded(teacher)], []
    for sample in batches[0]:
        ids = torch.tensor([sample.prompt_ids + sample.token_ids])
        ours, theirs = (each(ids).logits[0, len(sample.prompt_ids) - 1 : -1].softmax(-1) for each in pair)
        best = ours.topk(distil.TOP_K).indices
        p, q = ours.gather(-1, best), theirs.gather(-1, best)
        p_rest, q_rest = 1 - p.sum(-1), 1 - q.sum(-1)
        divergences.append((p * (p / q).log()).sum(-1) + p_rest * (p_rest / q_rest).log())
    return {"losses": losses, "first": torch.cat(divergences).mean().item()}


def several_models(server, model, large):
    """A push to each model, a snapshot, and the batches of sessions that called them."""
    student, teacher = tokenwire.Client(server["url"]), tokenwire.Client(server["url"], model="large")
    report = {"kept": student.create_snapshot("before")}
    [before] = student.score([[5, 6, 7]])
    student.push_weights(changed(model, 1), version=7)
    teacher.push_weights(loaded(large), version=3)
    scores = [student.score([[5, 6, 7]], model=name)[0] for name in (None, "large", "before")]
    report["versions"] = [each.version for each in scores]
    report["as_before"] = [each == before for each in scores]
    report["spans"] = [each.generate([[5]], max_tokens=1)[0].weight_versions[0].model for each in (student, teacher)]

    # Another client's adapter has a lower label than the base, which goes on being guarded under it.
    tokenwire.Client(server["url"]).push_adapter("other", adapted(model, 4), probe=False)
    report["under_adapter"] = student.generate([[5]], model="other", max_tokens=1)[0].weight_versions[0].base_version
    httpx2.post(f"{server['url']}/update_weight_version", json={"new_version": 6})
    report["base_behind"] = _failure(lambda: student.generate([[5]], adapter="other", max_tokens=1))
    httpx2.post(f"{server['url']}/update_weight_version", json={"new_version": 7})

    for session, names in {"judged": ["default", "large"], "frozen": ["before"]}.items():
        agent = openai.OpenAI(base_url=student.session_url(session), api_key="none")
        for name in names:
            agent.chat.completions.create(model=name, messages=[{"role": "user", "content": "Hi"}], max_tokens=2)
        student.update_session(session, reward=1)
    batches = [each.fetch_batch("judged") for each in (student, teacher)]
    report["batches"] = [[batch.versions, batch.foreign] for batch in batches]
    report["frozen"] = _failure(lambda: student.fetch_batch("frozen"))
    student.delete_snapshot("before")
    report["deleted"] = _failure(lambda: student.generate([[5]], model="before"))
    return report


def lost_name(server, model):
    """A gateway with one model ignores an unknown name on /generate."""
    owner, reader = tokenwire.Client(**server), tokenwire.Client(**server)
    owner.push_adapter("brief", adapted(model, 4), probe=False)
    reader.generate([[5]], model="brief", max_tokens=1)
    owner.unload_adapter("brief")
    return _failure(lambda: reader.generate([[5]], model="brief", max_tokens=1))


def _failure(call):
    try:
        call()
    except tokenwire.TokenwireError as error:
        return str(error)
    return None
