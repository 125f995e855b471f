"""Run by test_ranks.py in two processes. Each writes what it ended up with."""

import json
import os
import sys
import warnings
from pathlib import Path

import torch
from lessons import batch_of, course_of, noise_images, shaded_images
from toys import linear_task, small_cnn

import stockade
from stockade.core.model import Model
from stockade.core.ranks import current_ranks
from stockade.privacy import secret
from stockade.training import loop
from stockade.training.learner import Learner
from stockade.training.roles import Addon

warnings.simplefilter("ignore", stockade.StockadeWarning)
folder, data, results, trail = Path(sys.argv[1]), shaded_images(141), {}, []


class Watching(Addon):
    def after_update(self, learner):
        trail.append(Model(learner.model).digest())
        if len(trail) == stop_at:
            raise KeyboardInterrupt


def train(method, addons, **options):
    trail.clear()
    extra = data[0].flip(3) if "self-training" in addons else None
    options |= {"method": method, "addons": [*addons, Watching()], "extra_data": extra, "batch_size": 32}
    return stockade.train("small-cnn-8", data, stockade.Linf(0.01), **{"epochs": 2} | options)


stop_at = None
for method, *addons in json.loads(sys.argv[2]):
    report = train(method, addons)
    results[" ".join([method, *addons])] = [*trail, report.model.digest(), report.epochs]

report = train("n-fgsm", [], minutes=0.01)
results["minutes"] = [report.settings["batches"], report.model.digest()]

unbroken = train("atta", ["weight-averaging"]).model.digest()
stop_at, loop.SAVE_EVERY = 6, 0
try:
    train("atta", ["weight-averaging"], out=folder / "train")
except KeyboardInterrupt:
    stop_at = None
    results["resumed"] = (
        train("atta", ["weight-averaging"], out=folder / "train", resume=True).model.digest() == unbroken
    )

ranks, model, (pixels, labels) = (
    current_ranks(),
    torch.nn.Sequential(*list(small_cnn())[:1], torch.nn.Flatten()),
    noise_images(8),
)
mine = slice(ranks.rank, None, 2)
Learner(model, course_of((pixels, labels), ranks=ranks)).step(batch_of(pixels[mine], labels[mine], stockade.Linf(0)))
results["one step"] = model[0].bias.tolist()

gradients, draws, update, sample = [], [], Learner.update, secret.poisson_sample
secret.poisson_sample = lambda count, rate: draws.append([count, rate]) or sample(count, 0)
Learner.update = lambda learner: (
    setattr(learner.optimiser, "step", lambda: gradients.append(learner.weights[0].grad.clone())) or update(learner)
)
report = stockade.train("mlp", data, method="dp-sgd:epsilon=40", epochs=2, batch_size=47)
noise = torch.stack(gradients).std().item() * 47 / report.privacy["noise_multiplier"]
results["private"] = [noise, gradients[0].sum().item(), report.privacy["steps"], draws]

model, *data = linear_task(count=97)
report = stockade.audit(model, data, [stockade.Linf(0.01), stockade.Linf(0.02)], out=folder / "audit")
results["audit"] = [report.robust_correct, report.backward_passes, report.adversarial_images.sum().item()]
try:
    stockade.audit(model, data, stockade.Linf(0.01), seed=ranks.rank)
except stockade.InputError as error:
    results["disagreement"] = str(error)
(folder / f"{os.environ['RANK']}.json").write_text(json.dumps(results))
