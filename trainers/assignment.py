"""What rank 0 hands to the other processes. They only take steps: it does all that writes a file."""

import gc
import json
import time
from pathlib import Path

from autoseg.core.errors import AutosegError
from autoseg.core.record import Record
from autoseg.plans.model import TrainingSpec
from autoseg.runtime.devices import Runtime
from autoseg.storage.workspace import Run
from autoseg.trainers.cache import CachedCase
from autoseg.trainers.distributed import DistributedContext
from autoseg.trainers.loop import Clock, fit
from autoseg.trainers.sampling import Sampler
from autoseg.trainers.trainer import Trainer


class Assignment(Record):
    """One stage of one fold."""

    folder: Path
    model: TrainingSpec
    runtime: Runtime
    cases: list[CachedCase]
    held_out: list[CachedCase]
    class_weights: tuple[float, ...] | None

    def take_up(self, dist: DistributedContext) -> tuple[Trainer, Sampler, Sampler | None]:
        if dist.world_size > 1:
            gc.collect()  # DDP leaves an earlier stage's network in a cycle, and so on the GPU
        configuration = self.model.configuration
        trainer = Trainer(self.model, self.runtime, Run(self.folder), self.class_weights, dist)
        if len(set(map(abs, dist.all_reduce_max([trainer.start.steps, -trainer.start.steps])))) > 1:
            raise AutosegError(f"The processes see different checkpoints in {self.folder}. Put it on a shared disk.")
        share, recipe = dist.shard(configuration.batch_size), configuration.recipe
        plain = configuration.replace(recipe=recipe.replace(augmentation=recipe.augmentation.none()))
        held_out = Sampler(self.held_out, plain, self.model.seed, share) if self.held_out else None
        sampler = Sampler(self.cases, configuration, self.model.seed, share, teaches=self.model)
        return trainer, sampler, held_out

    def hand_out(self, dist: DistributedContext) -> tuple[Trainer, Sampler, Sampler | None]:
        if dist.world_size > 1:
            dist.broadcast(json.dumps(self.model_dump(), default=lambda path: str(path.absolute())).encode())
        return self.take_up(dist)


def follow(dist: DistributedContext) -> None:
    """Runs the assignments that rank 0 broadcasts, until it sends none."""
    while message := dist.broadcast():
        assignment = Assignment.model_validate(json.loads(message))
        fit(*assignment.take_up(dist), Clock(time.monotonic()))
