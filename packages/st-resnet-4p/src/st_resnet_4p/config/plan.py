"""The plan of one job. The coordinator writes it, and each rank reads it."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from st_resnet_4p.config.data_sources import Source
from st_resnet_4p.config.profile import Profile, Training
from st_resnet_4p.config.profile_loading import to_profile
from tierkit.errors import InputError
from tierkit.system.files import read_json, write_json

PLAN_SCHEMA = 1


@dataclass(frozen=True)
class Plan:
    job: str
    tier: str
    values: dict[str, Any]
    source: Source
    directory: Path
    """The job's own directory, inside the run's."""
    cores: list[list[int]]
    """The cores of each rank on this machine."""

    @cached_property
    def profile(self) -> Profile:
        return to_profile(self.values)

    @property
    def training(self) -> Training:
        return self.profile.get_training(self.job)

    @property
    def loop(self) -> str:
        """THOR reads each layer's activations between steps, which `Model.train` does not allow."""
        return "steps" if self.job == "thor" else self.profile.run.loop

    @property
    def convolutions(self) -> str:
        return (
            self.profile.net.convolutions if self.loop == "steps" and not self.profile.net.path else "native"
        )

    @property
    def classes(self) -> int:
        return self.profile.net.classes or len(self.source.class_names)

    @property
    def global_batch(self) -> int:
        return self.profile.run.ranks * self.profile.data.batch

    @property
    def steps_per_epoch(self) -> int:
        return self.source.train_count // self.global_batch

    @property
    def steps(self) -> int:
        return self.training.epochs * self.steps_per_epoch or self.training.steps

    @property
    def warm_up_steps(self) -> int:
        """The steps that are not timed. Whole epochs count only in a run that is measured in epochs."""
        run = self.profile.run
        epochs = min(run.warm_up_epochs, self.training.epochs - 1)
        return max(run.warm_up_steps, epochs * self.steps_per_epoch)

    @property
    def checks_first_step(self) -> bool:
        return self.profile.run.check_first_step and self.job == "momentum"

    def get_rank_path(self, rank: int, suffix: str) -> Path:
        return self.directory / f"rank_{rank}{suffix}"

    def validate_settings(self) -> None:
        """Refuse values that are each in range but do not fit together."""
        run, source = self.profile.run, self.source
        if not self.steps_per_epoch:
            raise InputError(
                f"{source.train_count} training images are too few for {run.ranks} ranks with batches of "
                f"{self.profile.data.batch}; lower data.batch"
            )
        if source.held_out_count < run.ranks:
            raise InputError(f"{source.held_out_count} held-out images are too few for {run.ranks} ranks")
        if self.classes < len(source.class_names):
            raise InputError(f"net.classes is {self.classes}, but the data has {len(source.class_names)}")
        if self.profile.net.path and self.job == "thor":
            raise InputError("THOR needs the package's own layers, so with --net run the momentum job")
        if run.stop_at_accuracy and not run.evaluate_every:
            raise InputError("run.stop_at_accuracy needs run.evaluate_every")
        if self.loop == "model" and (run.evaluate_every or self.checks_first_step):
            raise InputError(
                f"run.evaluate_every and run.check_first_step need the steps loop, and {self.job} runs "
                "under Model.train here"
            )

    def write(self) -> Path:
        fields = {name: value for name, value in asdict(self).items() if name != "directory"}
        write_json(self.directory / "plan.json", {**fields, "folder": self.directory}, schema=PLAN_SCHEMA)
        return self.directory / "plan.json"

    @classmethod
    def read(cls, path: Path) -> "Plan":
        stored = read_json(path, schema=PLAN_SCHEMA)
        source = Source(**stored["source"])
        return cls(stored["job"], stored["tier"], stored["values"], source, path.parent, stored["cores"])
