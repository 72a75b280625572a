"""Compares a job's fast paths with the plain path on its own device, and switches off those that differ.

`proof.py` shows on a CPU that a model may be packed. This shows that the job's dtype and kernels compute it rightly.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from swift_ext.runner.proof import _in_short
from swift_ext.runner.survey import from_all_ranks, is_first_rank

logger = logging.getLogger("swift_ext")

NOISE_MARGIN = 2
"""Where the plain path's own rounding is near a limit, a fast path may be this many times as far off."""


class Switchable(Protocol):
    """A speed-up, a kernel, or a way to lay out a batch."""

    @property
    def name(self) -> str: ...

    @property
    def is_on(self) -> bool: ...

    def switch_on(self) -> str: ...

    def switch_off(self) -> None: ...


class Distance(NamedTuple):
    """How far two readings are apart, as shares of their size."""

    states: float
    gradients: float

    def is_within(self, limits: Distance) -> bool:
        """Never if either is NaN."""
        return self.states <= limits.states and self.gradients <= limits.gradients

    def __str__(self) -> str:
        return f"{self.states:.2g} in the hidden states and {self.gradients:.2g} in the gradients"


@dataclass(frozen=True)
class Reading:
    """What a probe computes. The loss is no part of it, as it cannot tell a leak between rows from rounding."""

    states: Tensor
    """`[tokens, width]`."""
    gradients: Sequence[Tensor]

    def distance(self, expected: Reading) -> Distance:
        """The states' is the mean over the tokens, and the gradients count as one vector."""
        states, wanted = self.states.detach().float(), expected.states.detach().float()
        by_token = (states - wanted).norm(dim=1) / wanted.norm(dim=1)
        pairs = zip(self.gradients, expected.gradients, strict=True)
        error = _norm([(ours.float() - theirs.float()).norm() for ours, theirs in pairs])
        size = _norm([each.float().norm() for each in expected.gradients])
        return Distance(float(by_token.mean()), float(error / size.clamp(min=1e-30)))


def _norm(parts: Sequence[Tensor]) -> Tensor:
    return torch.stack([each.to(parts[0].device) for each in parts]).norm()


@dataclass(frozen=True)
class Probe:
    """One small computation, in two ways."""

    name: str
    plain: Callable[[], Reading]
    """It is called with all `switches` off."""
    fast: Callable[[], Reading]
    """As training would compute it with the switches as they are."""
    switches: Sequence[Switchable]
    """What it depends on, the most basic first."""
    limits: Distance


@dataclass(frozen=True)
class Findings:
    distances: dict[str, Distance]
    """Of each probe that found nothing wrong."""
    faults: dict[str, str]
    """The name of each switch that is now off, and why."""


def self_check(probes: Sequence[Probe], device: torch.device) -> Findings:
    """Run the probes, and switch off on all ranks what fails on any. The random state is left as it was."""
    own = Findings({}, {})
    with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.enable_grad():
        for probe in probes:
            _examine(probe, own)
    faults = dict(from_all_ranks(list(own.faults.items())))
    for probe in probes:
        for switch in probe.switches:
            if switch.name in faults:
                switch.switch_off()
    if is_first_rank():
        _report(Findings(own.distances, faults))
    return Findings(own.distances, faults)


def _examine(probe: Probe, findings: Findings) -> None:
    """If the probe fails with all its switches on, switch them on one by one, and leave out each that makes it fail."""
    suspects = [switch for switch in probe.switches if switch.is_on]
    _set(suspects, on=False)
    expected = _attempt(probe.plain)
    _set(suspects, on=True)
    if isinstance(expected, str):
        logger.warning("The self-check of %s is left out, since its plain path fails (%s).", probe.name, expected)
        return
    found = _measure(probe, expected)
    if isinstance(found, Distance) and found.is_within(probe.limits):
        findings.distances[probe.name] = found
        return

    _set(suspects, on=False)
    noise = _measure(probe, expected)
    if isinstance(noise, str) or not math.isfinite(sum(noise)):
        _set(suspects, on=True)
        logger.warning("The self-check of %s is left out, since it fails with no fast path (%s).", probe.name, noise)
        return
    if not noise.is_within(probe.limits):
        logger.warning("Even with no fast path, %s is off by %s. The self-check allows for that.", probe.name, noise)
    limits = Distance(*(max(limit, NOISE_MARGIN * each) for limit, each in zip(probe.limits, noise, strict=True)))
    for switch in suspects:
        switch.switch_on()
        found = _measure(probe, expected)
        if isinstance(found, Distance) and found.is_within(limits):
            continue
        switch.switch_off()
        outcome = f"fails ({found})" if isinstance(found, str) else f"differs from the plain path by {found}"
        findings.faults[switch.name] = f"with it, {probe.name} {outcome}"


def _set(switches: Sequence[Switchable], on: bool) -> None:
    for switch in switches:
        if on:
            switch.switch_on()
        else:
            switch.switch_off()


def _measure(probe: Probe, expected: Reading) -> Distance | str:
    found = _attempt(probe.fast)
    return found if isinstance(found, str) else found.distance(expected)


def _attempt(compute: Callable[[], Reading]) -> Reading | str:
    """The reading, or else the error. A kernel or a private operator may fail in any manner."""
    try:
        return compute()
    except Exception as error:
        return _in_short(error)


def _report(findings: Findings) -> None:
    for name, distance in findings.distances.items():
        logger.info("Self-check: %s is within %s of the plain path.", name, distance)
    for name, reason in findings.faults.items():
        logger.warning(
            "%s is off, since the self-check found that %s. Training goes on with the same rows in each step, but "
            "may take more time and memory. Please report this, with the output of `make gpu-check`.",
            name,
            reason,
        )
