"""A plan from a fingerprint and a request: a pure function."""

import math
from dataclasses import dataclass, field, replace

from autoseg.core.errors import AutosegError
from autoseg.core.units import GB
from autoseg.planners.auto import Role, TimePlanner
from autoseg.planners.cascades import choose_default, plan_cascades, plan_rstn
from autoseg.planners.choice import Choice
from autoseg.planners.fine_tuning import around
from autoseg.planners.forecast import Forecaster, least_seconds, too_short
from autoseg.planners.geometry import native_geometry
from autoseg.planners.handovers import CANDIDATE, LOWRES, RSTN, with_candidate_region
from autoseg.planners.options import check_options, with_options
from autoseg.planners.preparation import plan_preparation
from autoseg.planners.presets import FULL_STEPS, PRESETS, Allowance, allowance_for_card, plan_by_memory
from autoseg.planners.recipes import symmetry_of
from autoseg.plans.budget import Budget
from autoseg.plans.configuration import Configuration
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.network import NetworkName
from autoseg.plans.plan import Forecast, Init, Length, Options, Plan, Preset

DEFAULT_SECONDS = 1800
MOST_GB = 40  # plans do not grow past this
_FILE_SHARE = 0.25  # of the default time, at most, for reading and writing files
_LONG_SCHEDULE = FULL_STEPS // 4  # from here on nnU-Net's recipe is the proven one


@dataclass(frozen=True, kw_only=True)
class Request:
    name: str
    dataset: str | None
    preset: Preset
    network: NetworkName | None
    budget: Budget
    validated: float  # the largest share of the cases that a fold leaves out
    folds_reason: str
    init: Init | None = None
    options: Options = field(default_factory=Options)


def make_plan(fingerprint: Fingerprint, request: Request) -> Plan:
    """Refuses a stated time that cannot be met, and lets the default one grow."""
    asked = request.budget.seconds
    plan = _plan(fingerprint, request, asked)
    # More time brings a larger network, which needs more time in turn.
    while plan.length.seconds and plan.length.seconds < (least := least_seconds(plan.forecasts[plan.default])):
        plan = _plan(fingerprint, request, least)
    if asked and plan.length.seconds and plan.length.seconds > asked:
        raise too_short(asked, plan.length.seconds)
    return plan


def _plan(fingerprint: Fingerprint, request: Request, seconds: float | None) -> Plan:
    device = request.budget.device
    geometry, symmetry = native_geometry(fingerprint), symmetry_of(fingerprint)
    check_options(options := request.options, flat=geometry.is_flat)
    preparation, reasons = plan_preparation(fingerprint, geometry.axis_order, options)
    forecaster = Forecaster(fingerprint, preparation, device, request.validated)
    if (init := request.init) and geometry.is_flat and init.network.ndim == 3:
        raise AutosegError("--init is a 3D network, and the scans are single slices. Give a 2D one.")
    default = "2d" if geometry.is_flat or (init and init.network.ndim == 2) else "3d_fullres"
    memory_gb = (device.kind != "cpu" and request.budget.memory_gb) or device.memory_gb
    if seconds is None and request.preset == "auto" and device.kind != "cuda":
        seconds = max(DEFAULT_SECONDS, 60 * math.ceil(forecaster.file_seconds / _FILE_SHARE / 60))
    length = Length(seconds=seconds) if seconds else Length(steps=FULL_STEPS)

    auto, alone = request.preset == "auto", bool(init) or options.compartments is not None

    def split(configuration: Configuration) -> Configuration:
        return configuration.replace(compartments=options.compartments)

    def time_planner(seconds: float) -> TimePlanner:
        network, role = (
            request.network or "unet",
            Role(label=fingerprint.thinnest, native=bool(fingerprint.tubular), finish=split),
        )
        return TimePlanner(fingerprint, geometry, symmetry, forecaster, device, memory_gb, network, seconds, role, init)

    why = "the scans are single slices" if geometry.is_flat else "the scans are volumes"
    for allowance in _allowances(request, memory_gb):
        choices = plan_by_memory(fingerprint, geometry, allowance, symmetry, always_cascade=auto)
        if alone:
            choices = {default: Choice(split(around(init, choices[default].configuration)), choices[default].reasons)}
        forecast = forecaster.forecast(choices[default].configuration, length)
        if not auto or (forecast.steps >= _LONG_SCHEDULE and forecast.memory_bytes <= memory_gb * GB):
            if auto and not geometry.is_flat and not alone:
                full = choices[default]
                choices[CANDIDATE] = Choice(with_candidate_region(full.configuration), full.reasons)
                choices[RSTN] = plan_rstn(time_planner(forecast.total_seconds))
                why = "one stage: this time allows the scans' own spacing"
            break
    else:
        seconds = seconds or DEFAULT_SECONDS
        length, planner = Length(seconds=seconds), time_planner(seconds)
        choices = {default: planner.choose(2 if default == "2d" else 3)} if alone else {"2d": planner.choose(2)}
        if not geometry.is_flat and not alone:
            choices |= {"3d_fullres": planner.choose(3), **plan_cascades(planner), RSTN: plan_rstn(planner)}
            default, why = choose_default(planner, choices)
    applied = (
        options if auto and not options.loss else options.replace(skeleton=False)
    )  # a preset or --loss is as named
    choices = {name: with_options(choice, applied, fingerprint) for name, choice in choices.items()}
    configurations = {name: choice.configuration for name, choice in choices.items()}

    def forecast_of(configuration: Configuration) -> Forecast:
        previous = configurations[LOWRES] if configuration.previous_stage else None
        share = 1 - previous.time_share if previous else configuration.time_share
        return forecaster.after(previous).forecast(configuration, length.share(share))

    reasons |= _shared_reasons(fingerprint, request, length, memory_gb) | {"configuration": why}
    reasons |= {f"{name}.{topic}": why for name, choice in choices.items() for topic, why in choice.reasons.items()}
    if init:
        reasons["configuration"] = reasons[f"{default}.network"] = "that of the model given with --init"
        reasons[f"{default}.recipe"] += "; at a lower rate, for fine-tuning"
    return Plan(
        name=request.name,
        dataset=request.dataset,
        preset=request.preset,
        requested_network=request.network,
        init=init,
        options=options,
        budget=request.budget,
        length=length,
        labels=fingerprint.labels,
        preparation=preparation,
        default=default,
        configurations=configurations,
        reasons=reasons,
        forecasts={name: forecast_of(configuration) for name, configuration in configurations.items()},
    ).sealed()


def _allowances(request: Request, memory_gb: float) -> list[Allowance]:
    """The sizes of nnU-Net's plan that may serve, best first."""
    if request.preset != "auto":
        preset = PRESETS[request.preset]
        scaled = preset.scaled(request.budget.memory_gb or preset.memory_gb)
        return [replace(scaled, network=request.network or preset.network)]
    if request.budget.device.kind != "cuda":
        return []
    # Many labels, or single precision, take more memory than nnU-Net's count allows for, so smaller ones follow.
    largest = min(memory_gb, MOST_GB)
    sizes = [largest * 0.85**step for step in range(20)]
    least = min(largest / 2, 7) if request.budget.seconds else 0
    return [allowance_for_card(size, request.network) for size in sizes if size >= least]


def _shared_reasons(fingerprint: Fingerprint, request: Request, length: Length, memory_gb: float) -> dict[str, str]:
    device, regions = request.budget.device, fingerprint.labels.has_regions
    if length.steps:
        how_long = "nnU-Net's full schedule; --time sets a shorter one"
    elif request.budget.seconds:
        how_long = "a fold's wall clock, as given with --time"
    else:
        grown = ", grown to fit this dataset" * (length.seconds != DEFAULT_SECONDS)
        how_long = f"the default of 30 minutes a fold{grown}; --time sets another"
    speed = f"{device.gflops:,.0f} GFLOP/s"
    assumed = f"assumed to have {memory_gb:g} GB and {speed}; `train` measures the real one"
    return {
        "labels": "overlapping regions, each with a sigmoid" if regions else "masks carry these values",
        "folds": request.folds_reason,
        "device": f"measured at {speed}" if device.measured else assumed,
        "precision": "the quickest that was measured" if device.measured else "assumed",
        "length": how_long,
    }
