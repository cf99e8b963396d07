"""The training loop, for every configuration and recipe."""

import math
import time
from collections.abc import Callable
from contextlib import closing

from autoseg.core.errors import AutosegError
from autoseg.core.parallel import cores
from autoseg.core.progress import Progress, say
from autoseg.core.stopping import deferred_stop, next_save_after
from autoseg.plans.model import TrainState
from autoseg.trainers.batches import augment, load_ahead
from autoseg.trainers.metrics_logger import MetricsLogger
from autoseg.trainers.optimisers import rate_factor
from autoseg.trainers.sampling import Sampler
from autoseg.trainers.trainer import Trainer

_REVISE_AT = 0.6
_HELD_OUT_BATCHES = 24
_STEPS_PER_LOOK = {"cpu": 1, "mps": 10, "cuda": 10}  # reading the loss makes a GPU wait
_SETBACKS = 4  # without getting past the step that failed


class _DivergedError(Exception):
    """At that step."""


def fit(
    trainer: Trainer,
    sampler: Sampler,
    held_out: Sampler | None,
    *,
    title: str,
    origin: float,
    deadline: float,
    revise: Callable[[], float] | None = None,
) -> TrainState:
    """Trains for the model's steps or, if it has none, until `deadline`, where the schedule ends.

    Both times are on `time.monotonic`'s clock. `origin` is when the fold would have begun, had it never been
    interrupted. `revise` gives a new deadline, once the network has learnt enough to be tried. A team follows
    its leader's clock, and stops at one step. A run that diverges goes back to its last checkpoint.
    """
    first, worst, setbacks = trainer.start, 0, 0
    while True:
        try:
            return _stretch(trainer, sampler, held_out, first, title, origin, deadline, revise)
        except _DivergedError as error:
            rate, first, (step,) = first.rate, trainer.go_back(), error.args
        setbacks = 1 if first.steps > worst else setbacks + 1
        worst, fault = max(worst, step), f"Training diverged at step {step}: the loss or the weights are not finite"
        if setbacks > _SETBACKS:
            raise AutosegError(
                f"{fault}, even at {rate:g} of the learning rate. The last good checkpoint is kept. Lower the "
                "recipe's learning_rate in plan.json, or set the device's precision there to fp32, and train again."
            )
        # The first time it may have been the hardware, and the same steps are tried again.
        first = first.replace(rate=rate / 2 if setbacks > 1 else rate)
        if trainer.dist.is_main:
            say(f"{fault}. Going back to step {first.steps}, at {first.rate:g} of the learning rate.")


def _stretch(
    trainer: Trainer,
    sampler: Sampler,
    held_out: Sampler | None,
    first: TrainState,
    title: str,
    origin: float,
    deadline: float,
    revise: Callable[[], float] | None,
) -> TrainState:
    """From that position to the end, unless it is stopped or diverges."""
    model, runtime, dist = trainer.model, trainer.runtime, trainer.dist
    recipe, total_steps, stopped = model.configuration.recipe, model.length.steps, False
    step, done, loading = first.steps, first.done, first.loading_seconds
    begun = now = time.monotonic()
    next_save = now + next_save_after(0)
    smooth_loss, since, base = None, now, done
    threads = 1 if runtime.kind == "cpu" else min(cores(), 8)

    def save() -> TrainState:
        if not trainer.is_finite():
            raise _DivergedError(step)
        state = TrainState(
            steps=step,
            done=done,
            seconds=now - origin,
            step_seconds=first.step_seconds + now - begun,
            loading_seconds=loading,
            rate=first.rate,
        )
        if dist.is_main:
            trainer.save(state)
            metrics.save()
        return state

    def held_out_loss() -> float:
        assert held_out
        batches = (augment(held_out.crops(number), model, runtime.kind) for number in range(_HELD_OUT_BATCHES))
        metrics.note(step, done, {"held-out loss": (loss := trainer.loss_on(batches, 1))})
        return loss

    with (
        closing(load_ahead(sampler, step, threads, runtime.kind)) as stream,
        Progress(title, done, silent=not dist.is_main) as progress,
        closing(MetricsLogger(trainer.run, step)) as metrics,
        deferred_stop() as stop,
    ):
        while done < 1 and not stopped:
            crops = next(stream)
            batch = augment(crops, model, runtime.kind)
            # On a CPU the loader's thread takes its time from the step that it runs beside.
            loading += time.monotonic() - now + crops.processor_seconds * (runtime.kind == "cpu")
            rate = first.rate * rate_factor(recipe, step, done)
            loss = trainer.step(batch, rate, done)
            step += 1
            if step % _STEPS_PER_LOOK[runtime.kind] == 0:
                if not math.isfinite(value := float(loss)):  # it is the whole team's, so all go back together
                    raise _DivergedError(step)
                smooth_loss = value if smooth_loss is None else 0.95 * smooth_loss + 0.05 * value
                if dist.is_main:
                    metrics.note(step, done, {"loss": value, "learning rate": rate * recipe.learning_rate})
                    progress.update(done, f"step {step}, loss {smooth_loss:.3f}")
            now = time.monotonic()
            if total_steps:
                done = step / total_steps
            else:
                done = min(1.0, base + (1 - base) * (now - since) / max(deadline - since, 1e-9))
                if revise and _REVISE_AT <= done < 1:
                    deadline, revise = revise(), None
                    now = time.monotonic()
                    since, base = now, done
            agreed = dist.all_reduce_max([done, stop.is_set(), dist.is_main and now >= next_save])
            done, stopped = agreed[0], bool(agreed[1])
            if trainer.keeper.after_step(done, held_out_loss) and done < 1:
                done = 1.0
                if dist.is_main:
                    say(f"Stopping early at step {step}, as the loss on the held-out cases no longer falls.")
            if agreed[2]:
                save()
                cost, now = time.monotonic() - now, time.monotonic()
                next_save = now + next_save_after(cost)
        state = save()
        stopped = bool(dist.all_reduce_max([stopped or stop.is_set()])[0])  # so no one leaves before it is saved
    if stopped:
        if dist.is_main:
            say(f"Stopped and saved at step {step}. The same command resumes.")
        raise KeyboardInterrupt
    return state
