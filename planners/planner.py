"""A plan from a fingerprint and a request: a pure function."""

import math
from dataclasses import dataclass, replace

from autoseg.planners.auto import TimePlanner
from autoseg.planners.choice import Choice
from autoseg.planners.forecast import Forecaster, check_budget, least_seconds
from autoseg.planners.geometry import native_geometry
from autoseg.planners.preparation import plan_preparation
from autoseg.planners.presets import FULL_STEPS, PRESETS, allowance_for_card, plan_by_memory
from autoseg.planners.recipes import symmetry_of
from autoseg.plans.budget import Budget
from autoseg.plans.configuration import NetworkName
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.plan import Length, Plan, Preset

DEFAULT_SECONDS = 1800


@dataclass(frozen=True, kw_only=True)
class Request:
    name: str
    dataset: str | None
    preset: Preset
    network: NetworkName | None
    budget: Budget
    validated: float  # the largest share of the cases that a fold leaves out
    folds_reason: str


def make_plan(fingerprint: Fingerprint, request: Request) -> Plan:
    budget, device = request.budget, request.budget.device
    geometry, symmetry = native_geometry(fingerprint), symmetry_of(fingerprint)
    preparation, reasons = plan_preparation(fingerprint, geometry.axis_order)
    forecaster = Forecaster(fingerprint, geometry.axis_order, device, request.validated)
    default = "2d" if geometry.is_flat else "3d_fullres"
    memory_gb = (
        min(budget.memory_gb or math.inf, device.memory_gb) if device.measured else budget.memory_gb or device.memory_gb
    )

    choices: dict[str, Choice] = {}
    length, reasons["length"] = (Length(steps=FULL_STEPS), "nnU-Net's full schedule; --time plans for a shorter one")
    if budget.seconds is not None:
        length, reasons["length"] = (Length(seconds=budget.seconds), "a fold's wall clock, as given with --time")
    if request.preset != "auto":
        allowance = PRESETS[request.preset]
        allowance = replace(
            allowance.scaled(budget.memory_gb or allowance.memory_gb), network=request.network or allowance.network
        )
        choices = plan_by_memory(fingerprint, geometry, allowance, symmetry)
    elif device.kind == "cuda":
        full = plan_by_memory(fingerprint, geometry, allowance_for_card(memory_gb, request.network), symmetry)
        needed = forecaster.forecast(full[default].configuration, Length(steps=FULL_STEPS)).total_seconds
        choices = full if budget.seconds is None or budget.seconds >= needed else {}
    if not choices:
        planner = TimePlanner(
            fingerprint=fingerprint,
            geometry=geometry,
            symmetry=symmetry,
            forecaster=forecaster,
            device=device,
            memory_gb=memory_gb,
            network=request.network or "unet",
            seconds=budget.seconds or max(DEFAULT_SECONDS, 60 * math.ceil(4 * forecaster.file_seconds / 60)),
        )
        dimensions = {"2d": 2} if geometry.is_flat else {"2d": 2, "3d_fullres": 3}
        choices = {name: planner.choose(ndim) for name, ndim in dimensions.items()}
        length = Length(seconds=planner.seconds)
        if budget.seconds is None:
            least = least_seconds(forecaster.forecast(choices[default].configuration, length))
            length = Length(seconds=max(planner.seconds, 2 * least))
            grown = ", grown to fit this dataset" * (length.seconds != DEFAULT_SECONDS)
            reasons["length"] = f"the default of 30 minutes a fold{grown}; set another with --time"

    forecasts = {name: forecaster.forecast(choice.configuration, length) for name, choice in choices.items()}
    check_budget(forecasts[default], length)
    reasons |= {
        "labels": "overlapping regions, each with a sigmoid"
        if fingerprint.labels.has_regions
        else "masks carry these values",
        "folds": request.folds_reason,
        "device": f"measured at {device.gflops:,.0f} GFLOP/s"
        if device.measured
        else f"assumed to have {memory_gb:g} GB and {device.gflops:,.0f} GFLOP/s; `train` measures the real one",
        "precision": "the quickest that was measured" if device.measured else "assumed",
        "configuration": "the scans are single slices" if geometry.is_flat else "the scans are volumes",
    }
    reasons |= {f"{name}.{topic}": why for name, choice in choices.items() for topic, why in choice.reasons.items()}
    return Plan(
        name=request.name,
        dataset=request.dataset,
        preset=request.preset,
        requested_network=request.network,
        budget=budget,
        length=length,
        labels=fingerprint.labels,
        preparation=preparation,
        default=default,
        configurations={name: choice.configuration for name, choice in choices.items()},
        reasons=reasons,
        forecasts=forecasts,
    ).sealed()
