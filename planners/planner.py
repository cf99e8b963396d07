"""A plan from a fingerprint and a request: a pure function."""

import math
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from autoseg.core.errors import AutosegError
from autoseg.core.units import GB
from autoseg.planners.auto import TimePlanner
from autoseg.planners.cascades import choose_default, plan_cascades
from autoseg.planners.choice import CANDIDATE, RSTN, Choice, Role
from autoseg.planners.fine_tuning import around
from autoseg.planners.forecast import Forecaster, least_seconds, too_short
from autoseg.planners.geometry import Geometry, native_geometry
from autoseg.planners.handovers.region import with_candidate_region
from autoseg.planners.handovers.saliency import plan_rstn
from autoseg.planners.options import check_options, with_options
from autoseg.planners.preparation import plan_preparation
from autoseg.planners.presets import (
    FULL_STEPS,
    PRESETS,
    Allowance,
    allowance_for_card,
    plan_by_memory,
    with_nnunet_conventions,
)
from autoseg.planners.recipes import symmetry_of
from autoseg.planners.specks import are_specks, plan_for_specks
from autoseg.plans.budget import Budget
from autoseg.plans.configuration import Configuration
from autoseg.plans.fingerprint import Fingerprint
from autoseg.plans.network import NetworkName
from autoseg.plans.plan import Forecast, Init, Length, Options, Plan, Preset
from autoseg.plans.preparation import Preparation

DEFAULT_SECONDS = 1800
MOST_GB = 40  # plans do not grow past this
_FILE_SHARE = 0.25  # of the default time, at most, for reading and writing files
_LARGE_PICTURE = 90  # the percentile of the sizes that a patch should see whole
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

    @property
    def is_one_configuration(self) -> bool:
        """Whether it asks for what only a single stage can do."""
        return bool(self.init) or self.options.compartments is not None


class _Offer(NamedTuple):
    choices: dict[str, Choice]
    default: str
    reason: str  # for that default


def make_plan(fingerprint: Fingerprint, request: Request) -> Plan:
    """Returns the plan. It refuses a stated time that cannot be met, and lets the default one grow."""
    asked = request.budget.seconds
    plan = _plan(fingerprint, request, asked)
    # More time brings a larger network, which needs more time in turn.
    while plan.length.seconds and plan.length.seconds < (least := least_seconds(plan.forecasts[plan.default])):
        plan = _plan(fingerprint, request, least)
    if asked and plan.length.seconds and plan.length.seconds > asked:
        raise too_short(asked, plan.length.seconds)
    return plan


def _plan(fingerprint: Fingerprint, request: Request, seconds: float | None) -> Plan:
    geometry, options, auto = native_geometry(fingerprint), request.options, request.preset == "auto"
    check_options(options, flat=geometry.is_flat)
    preparation, reasons = plan_preparation(fingerprint, geometry.axis_order, options)
    planner = _time_planner(fingerprint, request, geometry, preparation)
    if seconds is None and auto and planner.device.kind != "cuda":
        seconds = max(DEFAULT_SECONDS, 60 * math.ceil(planner.forecaster.file_seconds / _FILE_SHARE / 60))
    length = Length(seconds=seconds) if seconds else Length(steps=FULL_STEPS)
    if not (offer := _offer_by_memory(planner, request, length)):
        length = Length(seconds=(seconds := seconds or DEFAULT_SECONDS))
        offer = _offer_by_time(replace(planner, seconds=seconds), request)

    applied = (
        options if auto and not options.loss else options.replace(skeleton=False)
    )  # a preset or --loss is as named
    choices = {name: with_options(choice, applied, fingerprint) for name, choice in offer.choices.items()}
    configurations = {name: choice.configuration for name, choice in choices.items()}

    def forecast_of(configuration: Configuration) -> Forecast:
        previous = configurations[configuration.previous_stage] if configuration.previous_stage else None
        share = 1 - previous.time_share if previous else configuration.time_share
        return planner.forecaster.after(previous).forecast(configuration, length.share(share))

    reasons |= _shared_reasons(fingerprint, request, length, planner.memory_gb) | {"configuration": offer.reason}
    reasons |= {f"{name}.{topic}": why for name, choice in choices.items() for topic, why in choice.reasons.items()}
    if request.init:
        reasons["configuration"] = reasons[f"{offer.default}.network"] = "that of the model given with --init"
        reasons[f"{offer.default}.recipe"] += "; at a lower rate, for fine-tuning"
    return Plan(
        **{name: getattr(request, name) for name in ("name", "dataset", "preset", "init", "options", "budget")},
        requested_network=request.network,
        length=length,
        labels=fingerprint.labels,
        preparation=preparation,
        default=offer.default,
        configurations=configurations,
        reasons=reasons,
        forecasts={name: forecast_of(configuration) for name, configuration in configurations.items()},
    ).sealed()


def _time_planner(
    fingerprint: Fingerprint, request: Request, geometry: Geometry, preparation: Preparation
) -> TimePlanner:
    """Returns the planner of a stage that works alone, for the default time."""
    device, init, network = request.budget.device, request.init, request.network or "unet"
    if init and geometry.is_flat and init.network.ndim == 3:
        raise AutosegError("--init is a 3D network, and the scans are single slices. Give a 2D one.")
    forecaster, symmetry = Forecaster(fingerprint, preparation, device, request.validated), symmetry_of(fingerprint)
    memory_gb = (device.kind != "cpu" and request.budget.memory_gb) or device.memory_gb
    finish = partial(Configuration.replace, compartments=request.options.compartments)
    role = Role(label=fingerprint.thinnest, native=bool(fingerprint.tubular), finish=finish)
    return TimePlanner(
        fingerprint, geometry, symmetry, forecaster, device, memory_gb, network, DEFAULT_SECONDS, role, init
    )


def _single_stage(planner: TimePlanner) -> tuple[str, str]:
    """Returns the name of the configuration that works alone, and the reason for it."""
    flat = planner.geometry.is_flat
    name = "2d" if flat or (planner.init and planner.init.network.ndim == 2) else "3d_fullres"
    return name, "the scans are single slices" if flat else "the scans are volumes"


def _offer_by_memory(planner: TimePlanner, request: Request, length: Length) -> _Offer | None:
    """Returns nnU-Net's configurations, if a preset asks for them or the budget allows them a long schedule."""
    auto, (default, why) = request.preset == "auto", _single_stage(planner)
    for allowance in _allowances(request, planner.memory_gb):
        choices = plan_by_memory(
            planner.fingerprint, planner.geometry, allowance, planner.symmetry, always_cascade=auto
        )
        full = choices[default]
        if request.is_one_configuration:
            choices = {default: Choice(planner.role.finish(around(request.init, full.configuration)), full.reasons)}
        forecast = planner.forecaster.forecast(choices[default].configuration, length)
        if auto and (forecast.steps < _LONG_SCHEDULE or forecast.memory_bytes > planner.memory_gb * GB):
            continue
        if auto and not (planner.geometry.is_flat or request.is_one_configuration):
            choices[CANDIDATE] = Choice(with_candidate_region(full.configuration), full.reasons)
            choices[RSTN] = plan_rstn(replace(planner, seconds=forecast.total_seconds))
            why = "one stage: this time allows the scans' own spacing"
        if not auto:
            choices = {name: with_nnunet_conventions(choice) for name, choice in choices.items()}
        return _Offer(choices, default, why)
    return None


def _offer_by_time(planner: TimePlanner, request: Request) -> _Offer:
    default, why = _single_stage(planner)
    if planner.geometry.is_flat:  # a picture is framed around its subject, which a part of it does not show
        geometry = native_geometry(planner.fingerprint, _LARGE_PICTURE)
        planner = replace(planner, geometry=geometry, role=replace(planner.role, ample_cover=1))
    if request.init and default == "3d_fullres" and request.init.network.norm == "batch" and are_specks(planner):
        return _Offer({default: plan_for_specks(planner)}, default, why)
    if request.is_one_configuration or planner.geometry.is_flat:
        return _Offer({default: planner.choose(2 if default == "2d" else 3)}, default, why)
    choices = {
        "2d": planner.choose(2),
        "3d_fullres": plan_for_specks(planner) if are_specks(planner) else planner.choose(3),
        **plan_cascades(planner),
        RSTN: plan_rstn(planner),
    }
    return _Offer(choices, *choose_default(planner, choices))


def _allowances(request: Request, memory_gb: float) -> list[Allowance]:
    """Returns the sizes of nnU-Net's plan that may serve, best first."""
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
        grown = "" if length.seconds == DEFAULT_SECONDS else ", grown to fit this dataset"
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
