"""The training loop, for every configuration and recipe."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass

from autoseg.core.progress import Progress, say
from autoseg.core.stopping import deferred_stop, next_save_after
from autoseg.plans.model import TrainState
from autoseg.trainers.batches import augment
from autoseg.trainers.checkpoints import DivergedError, with_recovery
from autoseg.trainers.loading import load_ahead
from autoseg.trainers.metrics_logger import MetricsLogger
from autoseg.trainers.optimisers import rate_factor
from autoseg.trainers.patch_validation import PatchValidator
from autoseg.trainers.sampling import Crops, Sampler
from autoseg.trainers.trainer import Trainer

_REVISE_AT = 0.6
_HELD_OUT_BATCHES = 24
_STEPS_PER_LOOK = {"cpu": 1, "mps": 20, "cuda": 20}  # reading the loss makes a GPU wait


@dataclass
class Clock:
    """A run's time, on `time.monotonic`'s clock. The schedule ends at `deadline`, unless the model has its steps."""

    origin: float  # when the fold would have begun, had it never been interrupted
    deadline: float = math.inf
    revise: Callable[[], float] | None = None  # gives a new deadline, once the network has learnt enough to be tried

    def advance(self, done: float, since: float) -> float:
        """Returns the share of the schedule that is done now, from what was done at an earlier moment."""
        done = min(1.0, done + (1 - done) * (time.monotonic() - since) / max(self.deadline - since, 1e-9))
        if self.revise and _REVISE_AT <= done < 1:
            self.deadline, self.revise = self.revise(), None
        return done


def fit(
    trainer: Trainer,
    sampler: Sampler,
    held_out: Sampler | None,
    clock: Clock,
    title: str = "",
    validator: PatchValidator | None = None,
) -> TrainState:
    """Trains to the end of the schedule. A run that diverges goes back to its last checkpoint.

    All processes follow the main one's clock, and stop at one step.
    """

    def attempt(start: TrainState) -> TrainState:
        with closing(MetricsLogger(trainer.run, start.steps)) as metrics:
            return _Loop(trainer, held_out, clock, metrics, start).run(sampler, title, validator)

    remedy = "Lower the recipe's learning_rate in plan.json, or set the device's precision there to fp32"
    return with_recovery(trainer, attempt, f"{remedy}, and train again.")


class _Loop:
    """The steps from `start` to the end, unless they are stopped or diverge."""

    def __init__(
        self, trainer: Trainer, held_out: Sampler | None, clock: Clock, metrics: MetricsLogger, start: TrainState
    ) -> None:
        self._trainer, self._held_out, self._clock, self._metrics, self._start = (
            trainer,
            held_out,
            clock,
            metrics,
            start,
        )
        self._step, self._done, self._loading_seconds = start.steps, start.done, start.loading_seconds
        self._begun = self._step_began = time.monotonic()
        self._smooth_loss: float | None = None

    def run(self, sampler: Sampler, title: str, validator: PatchValidator | None) -> TrainState:
        trainer, dist, device = self._trainer, self._trainer.dist, self._trainer.runtime.kind
        next_save, stopped = self._begun + next_save_after(0), 0.0
        with (
            closing(load_ahead(sampler, self._step, device)) as stream,
            Progress(title, self._done, silent=not dist.is_main) as progress,
            deferred_stop() as stop,
            ExitStack() as stack,
        ):
            stack.callback(trainer.finish_saving)
            while self._done < 1 and not stopped:
                self._take_step(next(stream), progress)
                if validator and self._step % validator.interval == 0 and (dice := validator.dice()) is not None:
                    self._metrics.note(self._step, self._done, {"validation Dice": dice})
                due = dist.is_main and time.monotonic() >= next_save
                self._done, stopped, saves = dist.all_reduce_max([self._advance(), stop.is_set(), due])
                if trainer.final_weights.after_step(self._done, self._held_out_loss) and self._done < 1:
                    self._done = 1.0
                    if dist.is_main:
                        say(f"Stopping early at step {self._step}, as the loss on the held-out cases no longer falls.")
                if saves:
                    self._save(background=device != "cpu")  # a CPU has no core to spare for it
                    now, run_seconds = time.monotonic(), self._step_seconds / max(self._done, 1e-9)
                    next_save = now + next_save_after(now - self._step_began, run_seconds)
            state = self._save()
            (stopped,) = dist.all_reduce_max([stopped or stop.is_set()])  # so that none leaves before it is saved
        if stopped:
            if dist.is_main:
                say(f"Stopped and saved at step {self._step}. The same command resumes.")
            raise KeyboardInterrupt
        return state

    def _take_step(self, crops: Crops, progress: Progress) -> None:
        model, device = self._trainer.model, self._trainer.runtime.kind
        batch, recipe = augment(crops, model, device), model.configuration.recipe
        # On a CPU the loader's thread takes its time from the step that it runs beside.
        self._loading_seconds += (
            time.monotonic() - self._step_began + (crops.processor_seconds if device == "cpu" else 0)
        )
        rate = self._start.rate * rate_factor(recipe, self._step, self._done)
        loss = self._trainer.step(batch, rate, self._done)
        self._step += 1
        if self._step % _STEPS_PER_LOOK[device] == 0:
            if not math.isfinite(value := float(loss)):  # it is the same in every process, so all go back together
                raise DivergedError(self._step)
            self._smooth_loss = value if self._smooth_loss is None else 0.95 * self._smooth_loss + 0.05 * value
            if self._trainer.dist.is_main:
                self._metrics.note(
                    self._step, self._done, {"loss": value, "learning rate": rate * recipe.learning_rate}
                )
                progress.update(self._done, f"step {self._step}, loss {self._smooth_loss:.3f}")

    def _advance(self) -> float:
        """Returns the share of the schedule that is done after this step."""
        steps = self._trainer.model.length.steps
        done = self._step / steps if steps else self._clock.advance(self._done, self._step_began)
        self._step_began = time.monotonic()
        return done

    def _held_out_loss(self) -> float:
        assert self._held_out
        model, device = self._trainer.model, self._trainer.runtime.kind
        batches = (augment(self._held_out.crops(number), model, device) for number in range(_HELD_OUT_BATCHES))
        self._metrics.note(self._step, self._done, {"held-out loss": (loss := self._trainer.loss_on(batches, 1))})
        return loss

    @property
    def _step_seconds(self) -> float:
        return self._start.step_seconds + self._step_began - self._begun

    def _save(self, *, background: bool = False) -> TrainState:
        if not self._trainer.is_finite():
            raise DivergedError(self._step)
        state = self._start.replace(
            steps=self._step,
            done=self._done,
            seconds=self._step_began - self._clock.origin,
            step_seconds=self._step_seconds,
            loading_seconds=self._loading_seconds,
        )
        if self._trainer.dist.is_main:
            self._trainer.save(state, background=background)
            self._metrics.save()
        return state
