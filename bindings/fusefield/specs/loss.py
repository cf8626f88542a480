"""Which loss a configuration asks for."""

from dataclasses import dataclass, field

from fusefield.config.section import Section
from fusefield.errors import ConfigError

LOSSES = (
    "L2",
    "RelativeL2",
    "RelativeL2Luminance",
    "L1",
    "RelativeL1",
    "Mape",
    "Smape",
    "CrossEntropy",
    "Variance",
    "Huber",
)


@dataclass(frozen=True)
class LossSpec:
    otype: str
    path: str = field(default="loss", compare=False)

    def check_width(self, n_output_dims: int) -> None:
        if self.otype == "RelativeL2Luminance" and n_output_dims < 3:
            raise ConfigError(
                f"{self.path}.otype is {self.otype!r}, which needs at least 3 outputs "
                f"(red, green and blue), but got {n_output_dims}"
            )


def parse_loss(config: object, path: str = "loss") -> LossSpec:
    section = Section(config, path)
    spec = LossSpec(section.choice("otype", "RelativeL2", LOSSES), path)
    section.warn_about_unknown_keys()
    return spec
