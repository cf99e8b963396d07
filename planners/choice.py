"""What a planner returns."""

from dataclasses import dataclass

from autoseg.plans.configuration import Configuration


@dataclass(frozen=True)
class Choice:
    configuration: Configuration
    reasons: dict[str, str]  # by topic
