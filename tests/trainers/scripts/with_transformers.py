"""The first launch is killed. The second resumes it, and runs every other two-process case."""

import json

import torch
from torch.nn.parallel import DistributedDataParallel

from tests.trainers.language_model import learning_rates, make_loader, make_model, make_trainer
from tests.trainers.scripts.run import Run
from tests.trainers.scripts.with_token_weights import train_epoch
from torchdata_kit import ConfigError

SAVE_EVERY = 2
EVALUATIONS = {
    "uneven": {"count": 5, "batch_size": 1, "even_steps": False},
    "repeating": {"count": 5, "batch_size": 1},
    "an idle rank": {"count": 1, "even_steps": False},
    "budget": {},
}


def other_cases(folder):
    results = {}
    # Evaluation comes between steps here, while the model is wrapped for DDP.
    settings = {"eval_strategy": "epoch", "save_strategy": "no"}
    eval_loader = make_loader(**EVALUATIONS["uneven"])
    trainer = make_trainer(folder / "grown", make_loader(40), eval_loader, **settings)
    trainer.train(resume_from_checkpoint=str(folder / "one process" / "checkpoint-3"))
    results["grown"] = {"seen": trainer.seen, "rates": learning_rates(trainer)}

    for name, settings in EVALUATIONS.items():
        trainer = make_trainer(folder / name, eval_loader=make_loader(**settings))
        results[name] = {"loss": trainer.evaluate()["eval_loss"], "seen": trainer.seen}

    try:
        make_trainer(folder / "refused", make_loader(**EVALUATIONS["uneven"])).train()
    except ConfigError as error:
        results["refused"] = str(error)

    model = DistributedDataParallel(make_model().eval())
    train_epoch(model, make_loader(count=12, batch_size=2), torch.optim.SGD(model.parameters(), 1))
    results["weights"] = model.module.lm_head.weight.tolist()
    return results


def main():
    run = Run()
    settings = {"receive": run.receive, "save_steps": SAVE_EVERY}
    trainer = make_trainer(run.folder / "run", make_loader(), **settings)
    trainer.train(resume_from_checkpoint=run.kill_at < 0)
    results = {"rates": learning_rates(trainer), **other_cases(run.folder)}
    run.log.with_suffix(".json").write_text(json.dumps(results))
    run.finish(trainer.model)


if __name__ == "__main__":
    main()
