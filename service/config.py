"""The configuration file: it composes each part's settings, and the environment overrides it."""

import os
import tomllib
from pathlib import Path
from typing import Any, Self

from pydantic import Field, PrivateAttr, ValidationError, model_validator

from onnstream.model.encoding.settings import FeatureSettings, LimitSettings
from onnstream.model.errors import ConfigError
from onnstream.model.settings import ModelSettings, Settings, StepSettings, TableSettings
from onnstream.service.config_keys import explain, keys_of, parse_text, suggestion, with_choices_respelt
from onnstream.service.config_slips import Slip, WrittenFloat, refuse_confusable_names, why_not_toml, without_slips
from onnstream.service.http.settings import ServeSettings
from onnstream.stream.files.settings import FileSettings
from onnstream.stream.kafka.settings import ConversionSettings, JoinSettings, KafkaSettings
from onnstream.stream.settings import GuardSettings, MonitorSettings, SamplingSettings
from onnstream.stream.store.settings import StoreSettings

DEFAULT_CONFIG = Path("onnstream.toml")
_PREFIX = "ONNSTREAM_"


class LearnSettings(StepSettings):
    devices: int = Field(
        1, ge=1, le=1024, description="Ranks that share the model on this machine: a GPU each, or a process."
    )
    rank_timeout_seconds: float = Field(30, ge=3, description="A rank that gives no sign for this long ends them all.")
    metrics_host: str = Field("127.0.0.1", description="The address on which `learn` exports its metrics.")
    metrics_port: int = Field(8001, ge=0, le=65535, description="The port of those metrics; 0 takes any free one.")


class Config(Settings):
    declared_features: FeatureSettings | None = Field(None, alias="features")
    files: FileSettings = Field(default_factory=FileSettings)
    limits: LimitSettings = Field(default_factory=LimitSettings)
    model: ModelSettings = Field(default_factory=ModelSettings)
    table: TableSettings = Field(default_factory=TableSettings)
    learn: LearnSettings = Field(default_factory=LearnSettings)
    kafka: KafkaSettings = Field(default_factory=KafkaSettings)
    join: JoinSettings | None = None
    conversions: ConversionSettings | None = None
    sampling: SamplingSettings = Field(default_factory=SamplingSettings)
    guard: GuardSettings = Field(default_factory=GuardSettings)
    monitor: MonitorSettings = Field(default_factory=MonitorSettings)
    store: StoreSettings = Field(default_factory=StoreSettings)
    serve: ServeSettings = Field(default_factory=ServeSettings)

    _path: Path = PrivateAttr(DEFAULT_CONFIG)

    @property
    def path(self) -> Path:
        return self._path

    @property
    def features(self) -> FeatureSettings:
        return self.require_features()

    def require_features(self) -> FeatureSettings:
        """Only some commands need them: a server finds the features in its snapshot."""
        if self.declared_features is None:
            lack = "has no [features] section" if self.path.exists() else "does not exist"
            raise ConfigError(f"{self.path} {lack}. Write one with `onnstream init SAMPLE`, or give --config FILE")
        return self.declared_features

    @property
    def join_window_seconds(self) -> float:
        return self.join.window_seconds if self.join else 0.0

    @property
    def history_delay_seconds(self) -> float:
        """How stale the learner sees the counts of `[features] history`, while no feed is late."""
        upstream = self.declared_features.label_delay_seconds if self.declared_features else 0.0
        return self.store.every_seconds + self.join_window_seconds + upstream

    def require_times_for_history(self) -> None:
        """For learning from files, which have no timestamps of their own."""
        if self.features.history and not self.features.time:
            raise ConfigError(
                f"{self.path}: [features] history needs each row's time. Name its column as [features] time"
            )

    def conversion_column(self) -> str | None:
        """For reading files."""
        if self.conversions and not (self.conversions.column and self.features.time):
            raise ConfigError(
                f"{self.path}: to read conversions from files, name the time of each row's conversion as "
                "[conversions] column, and the row's own as [features] time"
            )
        return self.conversions.column if self.conversions else None

    @model_validator(mode="after")
    def _check_label(self) -> Self:
        features, conversions = self.declared_features, self.conversions
        if features and features.label is None and (self.join or not conversions):
            raise ValueError("[features] label is required. Add it")
        if features and conversions and conversions.column in features.fields:
            raise ValueError(
                f'[conversions] column = "{conversions.column}" is also a field, and gives the outcome away'
            )
        if features:
            refuse_confusable_names(features, conversions.column if conversions else None)
        return self

    @model_validator(mode="after")
    def _check_totals(self) -> Self:
        for_single_events = {
            "[join]": self.join,
            "[conversions]": self.conversions,
            "[sampling] upstream_negatives": self.sampling.upstream_negatives != 1,
        }
        for key, is_set in for_single_events.items():
            if is_set and self.declared_features and self.declared_features.impressions:
                raise ValueError(f"{key} needs single events, and [features] impressions is for totals. Remove one")
        return self

    @model_validator(mode="after")
    def _check_field_count(self) -> Self:
        if self.declared_features and (count := len(self.declared_features.inputs)) > self.limits.fields:
            raise ValueError(f"[features] names {count} fields, and [limits] fields allows {self.limits.fields}")
        return self


def load_config(path: Path = DEFAULT_CONFIG) -> Config:
    """Only the default file may be absent."""
    return build_config(read_sections(path) if path != DEFAULT_CONFIG or path.exists() else {}, path)


def build_config(sections: dict[str, Any], path: Path, *, with_environment: bool = True) -> Config:
    """The configuration that a file at `path` holding these sections gives. Its paths are relative to it."""
    overridden = _lay_environment_over(sections) if with_environment else {}
    try:
        config = Config.model_validate(with_choices_respelt(without_slips(sections, Config), Config))
    except Slip as slip:
        raise ConfigError(f"{overridden.get(slip.place[:2], path)}: {slip}") from None
    except ValidationError as error:
        place, problem = explain(error, Config)
        raise ConfigError(f"{overridden.get(place[:2], path)}: {problem}") from None
    config = config.model_copy(
        update={
            name: _anchor(section, path.parent, {key for place, key in overridden if place == name})
            for name, section in config
            if section is not None
        }
    )
    config._path = path
    return config


def read_sections(path: Path) -> dict[str, Any]:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return tomllib.loads(text, parse_float=WrittenFloat)
    except OSError as error:
        raise ConfigError(f"{path}: {error.strerror}. Check --config, or write one with `onnstream init`") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it again as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {error}. {why_not_toml(text, str(error))}") from None


def _lay_environment_over(sections: dict[str, Any]) -> dict[tuple[str, ...], str]:
    """Returns the variable behind each (section, key) that it set. Empty variables count as unset."""
    known = [field.alias or name for name, field in Config.model_fields.items()]
    overridden: dict[tuple[str, ...], str] = {}
    for variable, text in os.environ.items():
        section, _, key = variable.upper().removeprefix(_PREFIX).lower().partition("__")
        if not (variable.upper().startswith(_PREFIX) and text):
            continue
        if not key:
            _refuse_single_underscore(variable, text)
            continue
        if section not in known:
            raise ConfigError(f"{variable}: there is no section [{section}]. {suggestion(section, known)}")
        if isinstance(keys := sections.setdefault(section, {}), dict):
            keys[key] = parse_text(text, Config, (section, key), variable)
            overridden[section, key] = variable
    return overridden


def _refuse_single_underscore(variable: str, text: str) -> None:
    """Kubernetes sets ONNSTREAM_SERVE_PORT=tcp://... for a service named onnstream-serve."""
    section, _, key = variable.lower().partition("_")[2].partition("_")
    if key in keys_of(Config, [section]) and not text.startswith("tcp://"):
        meant = f"{_PREFIX}{section}__{key}".upper()
        raise ConfigError(f"{variable} sets nothing. For [{section}] {key}, name it {meant}, with two underscores")


def _anchor(section: Settings, folder: Path, from_environment: set[str]) -> Settings:
    """Makes the section's paths absolute. Those from the environment start at the working directory."""

    def base(key: str) -> Path:
        return Path.cwd() if key in from_environment else folder.absolute()

    if isinstance(section, StoreSettings):
        return section.relative_to(base("url"))
    paths = {key: base(key) / value.expanduser() for key, value in section if isinstance(value, Path)}
    return section.model_copy(update=paths)
