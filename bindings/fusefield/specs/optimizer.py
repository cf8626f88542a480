"""Validated optimizer configurations: four update rules, and wrappers that nest freely."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fusefield.config.section import Section
from fusefield.errors import ConfigError

_MAX_COUNT = 2**62
_MAX_AVERAGED_SAMPLES = 2**16
_MAX_AVERAGED_VALUES = 2**36  # 256 GiB, and more than the default needs for the largest real grid
_MIN_EPSILON = 2.0**-100  # with none at all, a zero gradient would turn its parameter into NaN


class OptimizerSpec:
    @property
    def initial_rate(self) -> float:
        """The learning rate before any step. A Composite's is a multiplier, 1."""
        raise NotImplementedError

    def check_size(self, n_params: int) -> None:
        """Raises a ConfigError if the optimizer cannot serve that many parameters."""

    def restricted(self, begin: int, end: int) -> OptimizerSpec:
        """The optimizer that parameters `begin` to `end` see, counted from `begin`."""
        return self


@dataclass(frozen=True)
class WeightDecay:
    relative: float
    absolute: float


@dataclass(frozen=True)
class LeafSpec(OptimizerSpec):
    learning_rate: float

    @property
    def initial_rate(self) -> float:
        return self.learning_rate


@dataclass(frozen=True)
class SgdSpec(LeafSpec):
    l2_reg: float


@dataclass(frozen=True)
class MomentsSpec(LeafSpec):
    beta1: float
    beta2: float
    epsilon: float
    decay: WeightDecay


@dataclass(frozen=True)
class AdamSpec(MomentsSpec):
    l2_reg: float
    non_matrix_l2_reg: float
    non_matrix_learning_rate_factor: float
    gradient_clipping_magnitude: float
    clipping_magnitude: float
    adabound: bool
    optimize_matrix_params: bool
    optimize_non_matrix_params: bool
    skip_zero_grad_non_matrix_params: bool

    @property
    def has_short_counters(self) -> bool:
        """Whether debiasing is over, to float32's precision, when 16 bits have been counted."""
        return max(self.beta1, self.beta2) ** 0xFFFF < 2**-30

    @property
    def max_updates(self) -> int:
        """Where a parameter's own counter stops."""
        return 0xFFFF if self.has_short_counters else 0x7FFFFFFF


@dataclass(frozen=True)
class NovogradSpec(MomentsSpec):
    pass


@dataclass(frozen=True)
class ShampooSpec(MomentsSpec):
    beta3: float
    beta_shampoo: float
    identity: float
    l2_reg: float
    cg_on_momentum: bool
    frobenius_normalization: bool


@dataclass(frozen=True)
class WrapperSpec(OptimizerSpec):
    nested: OptimizerSpec

    @property
    def initial_rate(self) -> float:
        return self.nested.initial_rate

    def check_size(self, n_params: int) -> None:
        self.nested.check_size(n_params)

    def restricted(self, begin: int, end: int) -> OptimizerSpec:
        return replace(self, nested=self.nested.restricted(begin, end))


@dataclass(frozen=True)
class EmaSpec(WrapperSpec):
    decay: float


@dataclass(frozen=True)
class AverageSpec(WrapperSpec):
    n_samples: int
    path: str = field(compare=False)

    def check_size(self, n_params: int) -> None:
        if self.n_samples * n_params > _MAX_AVERAGED_VALUES:
            raise ConfigError(
                f"{self.path}.n_samples is {self.n_samples}, but must be at most"
                f" {_MAX_AVERAGED_VALUES // n_params} for {n_params:,} parameters"
            )
        super().check_size(n_params)


@dataclass(frozen=True)
class BatchedSpec(WrapperSpec):
    batch_size_multiplier: int


@dataclass(frozen=True)
class LookaheadSpec(WrapperSpec):
    alpha: float
    n_steps: int


@dataclass(frozen=True)
class ExponentialDecaySpec(WrapperSpec):
    decay_base: float
    decay_start: int
    decay_interval: int
    decay_end: int


@dataclass(frozen=True)
class Part:
    """A Composite's child and the parameters that it owns."""

    spec: OptimizerSpec
    begin: int
    end: int


@dataclass(frozen=True)
class CompositeSpec(OptimizerSpec):
    parts: tuple[Part, ...]
    path: str = field(compare=False)

    @property
    def initial_rate(self) -> float:
        return 1.0

    def check_size(self, n_params: int) -> None:
        for i, part in enumerate(self.parts):
            size = part.end - part.begin
            if part.end > n_params:
                raise ConfigError(
                    f"{self.path}.nested[{i}].n_params_to_optimize is {size}, but must be at most "
                    f"{n_params - part.begin}: what earlier children leave of {n_params} parameters"
                )
            part.spec.check_size(size)

    def restricted(self, begin: int, end: int) -> OptimizerSpec:
        parts = []
        for part in self.parts:
            low, high = max(part.begin, begin), min(part.end, end)
            if low < high:
                spec = part.spec.restricted(low - part.begin, high - part.begin)
                parts.append(Part(spec, low - begin, high - begin))
        # One child stays in any case, because it counts the steps.
        idle = Part(self.parts[0].spec.restricted(0, 0), 0, 0)
        return replace(self, parts=tuple(parts or [idle]))


def parse_optimizer(config: object, path: str = "optimizer") -> OptimizerSpec:
    return _parse(Section(config, path))


def _parse(section: Section) -> OptimizerSpec:
    spec = _PARSERS[section.choice("otype", "Adam", _PARSERS)](section)
    section.warn_about_unknown_keys()
    return spec


def _rate(section: Section) -> float:
    return section.real("learning_rate", 1e-3, minimum=0)


def _beta(section: Section, key: str, default: float) -> float:
    return section.real(key, default, minimum=0, below=1)


def _moments(section: Section, beta2: float) -> tuple[float, float, float, float, WeightDecay]:
    """The fields of a MomentsSpec."""
    return (
        _rate(section),
        _beta(section, "beta1", 0.9),
        _beta(section, "beta2", beta2),
        max(section.real("epsilon", 1e-8, minimum=0), _MIN_EPSILON),
        WeightDecay(
            relative=section.real("relative_decay", 0, minimum=0),
            absolute=section.real("absolute_decay", 0, minimum=0),
        ),
    )


def _adam(section: Section) -> AdamSpec:
    return AdamSpec(
        *_moments(section, beta2=0.999),
        l2_reg=section.real("l2_reg", 1e-8, minimum=0),
        non_matrix_l2_reg=section.real("non_matrix_l2_reg", 0, minimum=0),
        non_matrix_learning_rate_factor=section.real(
            "non_matrix_learning_rate_factor", 1, minimum=0
        ),
        gradient_clipping_magnitude=section.real("gradient_clipping_magnitude", 0, minimum=0),
        clipping_magnitude=section.real("clipping_magnitude", 0, minimum=0),
        adabound=section.flag("adabound", False),
        optimize_matrix_params=section.flag("optimize_matrix_params", True),
        optimize_non_matrix_params=section.flag("optimize_non_matrix_params", True),
        skip_zero_grad_non_matrix_params=section.flag("skip_zero_grad_non_matrix_params", True),
    )


def _sgd(section: Section) -> SgdSpec:
    return SgdSpec(_rate(section), l2_reg=section.real("l2_reg", 1e-8, minimum=0))


def _novograd(section: Section) -> NovogradSpec:
    return NovogradSpec(*_moments(section, beta2=0.999))


def _shampoo(section: Section) -> ShampooSpec:
    return ShampooSpec(
        *_moments(section, beta2=0.99),
        beta3=_beta(section, "beta3", 0.9),
        beta_shampoo=_beta(section, "beta_shampoo", 0.9),
        identity=section.real("identity", 0.01, above=0, maximum=1),
        l2_reg=section.real("l2_reg", 1e-5, minimum=0),
        cg_on_momentum=section.flag("cg_on_momentum", True),
        frobenius_normalization=section.flag("frobenius_normalization", True),
    )


def _nested(section: Section) -> OptimizerSpec:
    return _parse(section.child("nested"))


def _ema(section: Section) -> EmaSpec:
    section.flag("full_precision", False)  # the average is kept in float32 either way
    return EmaSpec(_nested(section), decay=_beta(section, "decay", 0.99))


def _average(section: Section) -> AverageSpec:
    n_samples = section.integer("n_samples", 128, 1, _MAX_AVERAGED_SAMPLES)
    return AverageSpec(_nested(section), n_samples, section.path)


def _batched(section: Section) -> BatchedSpec:
    return BatchedSpec(_nested(section), section.integer("batch_size_multiplier", 16, minimum=1))


def _lookahead(section: Section) -> LookaheadSpec:
    return LookaheadSpec(
        _nested(section),
        alpha=section.real("alpha", 0.5, minimum=0, maximum=1),
        n_steps=section.integer("n_steps", 16, minimum=1),
    )


def _exponential_decay(section: Section) -> ExponentialDecaySpec:
    return ExponentialDecaySpec(
        _nested(section),
        decay_base=section.real("decay_base", 0.1, minimum=0),
        decay_start=section.integer("decay_start", 10_000, 0, _MAX_COUNT),
        decay_interval=section.integer("decay_interval", 10_000, 1, _MAX_COUNT),
        decay_end=section.integer("decay_end", 10_000_000, 0, _MAX_COUNT),
    )


def _composite(section: Section) -> CompositeSpec:
    parts, begin = [], 0
    for child in section.children("nested"):
        end = begin + child.integer("n_params_to_optimize", 0, maximum=_MAX_COUNT)
        parts.append(Part(_parse(child), begin, end))
        begin = end
    return CompositeSpec(tuple(parts), section.path)


_PARSERS: dict[str, Callable[[Section], OptimizerSpec]] = {
    "Adam": _adam,
    "SGD": _sgd,
    "Novograd": _novograd,
    "Shampoo": _shampoo,
    "EMA": _ema,
    "Average": _average,
    "Batched": _batched,
    "Lookahead": _lookahead,
    "ExponentialDecay": _exponential_decay,
    "Composite": _composite,
}
OPTIMIZERS = tuple(_PARSERS)
