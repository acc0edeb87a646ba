"""Settles which model is judged and on which events, and takes it through the log."""

import threading
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.errors import ConfigError, Failure
from onnstream.model.scorer import ModelScorer
from onnstream.model.snapshot.definition import read_definition
from onnstream.service.config import Config
from onnstream.service.evaluation.catalogue import Catalogue
from onnstream.service.evaluation.choices import LoggedChoices
from onnstream.service.evaluation.findings import Findings, Judged
from onnstream.service.evaluation.learned import LearnedEvents
from onnstream.service.evaluation.listed import ListedChoices
from onnstream.service.evaluation.log import STOPPED, ChoiceLog, LogForm
from onnstream.service.evaluation.policies import Policies
from onnstream.service.outputs import whole_or_absent
from onnstream.service.progress import Progress
from onnstream.service.stored import existing_store
from onnstream.service.training.plan import rereadable
from onnstream.stream.files.folders import files_in
from onnstream.stream.files.opening import is_rereadable
from onnstream.stream.files.reading import Files
from onnstream.stream.store.loading import load_scorer
from onnstream.stream.store.manifest import Manifest
from onnstream.stream.store.store import Store

_LEAST_UNLEARNED = 0.1  # of a log. Less, if it is also too thin, is not worth judging a stored model on


@dataclass(frozen=True)
class EvaluationPlan:
    paths: Sequence[Path]
    name: str | None
    version: int | None
    learns: bool
    includes_learned: bool
    exploration: float
    candidate_fields: Sequence[str]
    within: Sequence[str]
    terms: Path | None


class Evaluation:
    def __init__(self, config: Config, plan: EvaluationPlan, stopping: threading.Event) -> None:
        self._config, self._plan, self._stopping, self._paths = config, plan, stopping, plan.paths
        self._catalogue: Catalogue | None = None

    def run(self) -> Findings:
        with ExitStack() as stack:
            if self._plan.candidate_fields:
                self._paths = stack.enter_context(rereadable(self._paths))
            return self._run()

    def _run(self) -> Findings:
        config, plan = self._config, self._plan
        is_named = plan.name is not None or plan.version is not None
        if plan.learns and not is_named:
            return self._learning(self._settings(), Judged())
        store = existing_store(config, plan.name)
        if plan.learns:
            checkpoint = _checkpoint(store, plan.version)
            judged = Judged(plan.name, checkpoint.version)
            return self._learning(self._settings(checkpoint.definition), judged, (store, checkpoint))
        if not is_named and config.declared_features and not store.catalog().versions:
            return self._learning(self._settings(), Judged(instead_of=f"The store {store.url} has no snapshot"))

        scorer, manifest = load_scorer(store, plan.version)
        config = self._settings(manifest.definition)
        findings = self._stored(config, scorer, self._learned(store, manifest, config), manifest)
        events, learned = findings.log.events, findings.log.already_learned
        if events and not (events < _LEAST_UNLEARNED * (events + learned) and findings.is_thin):
            return findings
        cause = f"Snapshot {manifest.version} has already learned {learned:,} of the {events + learned:,} events"
        if plan.version is None and all(map(is_rereadable, files_in(self._paths))):
            return self._learning(config, Judged(instead_of=f"{cause}, which would flatter it"), quiet=True)
        if events:
            return findings
        raise Failure(f"s{cause[1:]}, which would flatter it. Give a later log, an earlier --version, or --learn alone")

    def _stored(
        self, config: Config, scorer: ModelScorer, learned: LearnedEvents | None, manifest: Manifest
    ) -> Findings:
        choice_log = ChoiceLog(self._paths, config, self._form_for(config), learned, quiet=False)
        with ExitStack() as stack:
            policies = self._policies(stack)
            for logged in stack.enter_context(closing(self._shown_progress(choice_log))):
                scored = scorer.score(logged.candidates, logged.shared, spread=True)
                variances = scored.variances["ctr"]
                assert scored.ctr is not None and variances is not None
                policies.add(logged, scored.ctr, variances, scorer.new_variances("ctr"))
        judged = Judged(self._plan.name, manifest.version, learns=False, is_unchecked=learned is None)
        return Findings(judged, choice_log, policies)

    def _learning(
        self, config: Config, judged: Judged, start: tuple[Store, Manifest] | None = None, *, quiet: bool = False
    ) -> Findings:
        from onnstream.service.evaluation.learning import choose_and_learn  # which loads torch

        learned = start and self._learned(*start, config)
        choice_log = ChoiceLog(self._paths, config, self._form_for(config), learned, quiet=quiet)
        with ExitStack() as stack:
            policies, logged = self._policies(stack), stack.enter_context(closing(self._shown_progress(choice_log)))
            skipped = choose_and_learn(config, start and (start[0].url, start[1]), logged, policies)
            if not choice_log.events:
                raise Failure(
                    f"checkpoint {judged.version} has already learned all {choice_log.already_learned:,} events. "
                    "Give a later log, an earlier --version, or --learn alone"
                )
        return Findings(judged._replace(is_unchecked=bool(start and not learned)), choice_log, policies, skipped)

    def _learned(self, store: Store, manifest: Manifest, config: Config) -> LearnedEvents | None:
        return None if self._plan.includes_learned else LearnedEvents.of(store, manifest, config.features.fields)

    def _policies(self, stack: ExitStack) -> Policies:
        terms = stack.enter_context(whole_or_absent(self._plan.terms)) if self._plan.terms else None
        return Policies(self._plan.exploration, self._config.sampling, terms)

    def _shown_progress(self, choice_log: ChoiceLog) -> Generator[LoggedChoices, None, None]:
        with Progress("evaluate") as progress:
            for logged in choice_log.read(self._stopping):
                progress.show(choice_log.events, fraction=choice_log.fraction_read)
                yield logged

    def _form_for(self, config: Config) -> LogForm:
        plan = self._plan
        if not plan.candidate_fields:
            return ListedChoices(config.features, config.limits)
        if self._catalogue is None:  # a second pass has the same features as the first
            self._catalogue = catalogue = Catalogue(config.features, config.limits, plan.candidate_fields, plan.within)
            for block in Files(self._paths, config.files, config.limits, catalogue.selection, quiet=True).blocks():
                if self._stopping.is_set():
                    raise Failure(STOPPED)
                catalogue.collect(block)
        self._catalogue.start()
        return self._catalogue

    def _settings(self, definition: dict[str, Any] | None = None) -> Config:
        """For a stored model, its own fields and shape. Only the click model plays a part."""
        config = self._config
        features, model = config.declared_features, config.model
        if definition:
            stored, layout = read_definition(definition)
            features, model = _as_logged(stored, features), layout.settings
        features = features or config.require_features()
        if features.label is None:
            raise ConfigError("evaluate estimates a click rate, and this model has no [features] label to learn one by")
        if features.impressions:
            raise ConfigError("evaluate needs single choices, and [features] impressions is for rows of totals")
        features = features.model_copy(update={"propensity": features.propensity or "propensity", "logged_ctr": None})
        monitor = config.monitor.model_copy(update={"fields": ()})
        changes = {"declared_features": features, "model": model, "conversions": None, "monitor": monitor}
        return config.model_copy(update=changes)


def _as_logged(stored: FeatureSettings, declared: FeatureSettings | None) -> FeatureSettings:
    """The configuration describes the log, which may name its outcomes otherwise than the model's own events did."""
    if declared is None or stored.label is None:
        return stored
    roles = {key: getattr(declared, key) or getattr(stored, key) for key in ("label", "time", "propensity")}
    roles |= {"weight": declared.weight, "impressions": declared.impressions}
    defaults = {name: value for name, value in declared.defaults.items() if name in roles.values()}
    tables = {"defaults": stored.defaults | defaults, "time_formats": stored.time_formats | declared.time_formats}
    return stored.model_copy(update=roles | tables)


def _checkpoint(store: Store, version: int | None) -> Manifest:
    catalog = store.catalog()
    manifest = next(iter(catalog.lineage()), None) if version is None else catalog.manifest(version)
    if not (manifest and manifest.checkpoint):
        lack = f"the store {store.url} has none" if version is None else f"snapshot {version} is none"
        raise Failure(f"--learn goes on from a checkpoint, and {lack}. See `onnstream snapshots list`")
    return manifest
