"""Carries out the orders of a model that has no learner, by writing its last checkpoint again without their values.

It goes by the checkpoint alone. The configuration at hand may be another model's, and would change this one.
"""

from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from onnstream.model.engine import OneDevice
from onnstream.model.history.counts import bytes_per_row
from onnstream.model.learner import ModelLearner
from onnstream.model.network.layout import Layout
from onnstream.model.ranks.engine import start_ranks
from onnstream.model.ranks.team import Team
from onnstream.model.settings import ConversionModelSettings, TableSettings
from onnstream.model.snapshot.definition import read_definition
from onnstream.model.state import CVR, HISTORY, LEVEL_OFFSET, ModelSnapshot, State, gather, part_of_rank, scatter
from onnstream.model.table.forgotten import ForgottenValues
from onnstream.model.table.table import MIN_IDS
from onnstream.model.validation.slices import SLICES_OF
from onnstream.service.config import LearnSettings
from onnstream.service.training.launching import ranks_for
from onnstream.stream.publishing.forgetting import Forgetting
from onnstream.stream.publishing.resuming import load_checkpoint
from onnstream.stream.settings import (
    MOST_MONITORED_VALUES,
    GuardSettings,
    MonitorSettings,
    SamplingSettings,
    TrackingSettings,
)
from onnstream.stream.store.catalog import Catalog
from onnstream.stream.store.erasures import StandingErasures
from onnstream.stream.store.lease import Lease
from onnstream.stream.store.manifest import STREAM_PART, Manifest
from onnstream.stream.store.parts import StoredParts
from onnstream.stream.store.store import Store
from onnstream.stream.store.writer import Draft, Writer
from onnstream.stream.suggestions import without_values
from onnstream.stream.trainer import Trainer
from onnstream.stream.warnings import without_names

_WITH_VALUES = ("watch", "leaps", "breaker", "conversions")  # of the trainer's parts, beside the slices
_CVR_ID_BYTES = 256  # at most


def rewrite_checkpoint(store: Store, keep_days: int, lease: Lease) -> None:
    """An order to rewind or to accept is left for the learner."""
    catalog, standing = store.catalog(), store.erasures.read()
    store.remove_drafts()

    def rewrite(checkpoint: Manifest) -> Manifest:
        parts = StoredParts(store.url, checkpoint)
        model, stream = checkpoint.snapshot_of(parts), checkpoint.stream_of(parts[STREAM_PART])
        settings = LearnSettings(device="cpu", devices=model.ranks)
        with ranks_for(settings) as team:
            trainer = _restored(model, stream["trainer"], settings, team)
            forgetting = Forgetting.from_checkpoint(trainer, checkpoint, catalog, standing)
            forgetting.follow(standing)
            stream["trainer"] = _with_changes(stream["trainer"], trainer.state())
            draft = _draft(trainer.learner, gather(stream), checkpoint, model, catalog)
            return Writer(store, keep_days, lease).write(replace(draft, forgotten=forgetting.carried_out))

    if written := load_checkpoint(store, catalog, None, rewrite):
        _rewrite_status(store, written, standing)


def _restored(model: ModelSnapshot, state: State, settings: LearnSettings, team: Team | None) -> Trainer:
    features, layout = read_definition(model.definition)
    conversions = None
    if of_cvr := model.definition.get("conversions"):
        room = _mebibytes(len(model.parts[CVR]["keys"]) * _CVR_ID_BYTES)
        conversions = ConversionModelSettings(window_seconds=of_cvr["window_seconds"], table_mb=room)
    table = _table_that_holds(model, layout, max(map(len, features.history_entries.values()), default=0))
    start_engine = partial(start_ranks, team) if team else OneDevice
    learner = ModelLearner(features, layout.settings, table, settings, conversions, start_engine)
    learner.restore(model)
    sliced = tuple(name.removeprefix(SLICES_OF) for name in state.values["validation"] if name.startswith(SLICES_OF))
    monitor = MonitorSettings(fields=sliced, max_values=MOST_MONITORED_VALUES)
    trainer = Trainer(learner, SamplingSettings(), GuardSettings(), monitor, conversions=TrackingSettings())
    trainer.restore(state)
    return trainer


def _table_that_holds(model: ModelSnapshot, layout: Layout, most_combined: int) -> TableSettings:
    ids = max(MIN_IDS, *(len(model.parts[part_of_rank("rows", rank)]["keys"]) for rank in range(model.ranks)))
    counts = len(model.parts[HISTORY]["keys"]) if most_combined else 0
    return TableSettings(
        memory_mb=_mebibytes((ids + len(layout.fields)) * layout.bytes_per_id),
        history_mb=_mebibytes(2 * counts * bytes_per_row(most_combined)),
        served_rows="float32" if model.parts["rows"]["weights"].dtype == np.float32 else "float16",
    )


def _mebibytes(size: int) -> int:
    return (size >> 20) + 1


def _with_changes(stored: State, now: State) -> State:
    """The other parts stay as they were stored, since restoring fits some to the settings."""
    old, new = scatter(stored), scatter(now)
    slices = {name: part for name, part in scatter(new["validation"]).items() if name.startswith(SLICES_OF)}
    changed = {name: new[name] for name in _WITH_VALUES if name in new}
    return gather(old | changed | {"validation": gather(scatter(old["validation"]) | slices)})


def _draft(
    learner: ModelLearner, stream: State, checkpoint: Manifest, stored: ModelSnapshot, catalog: Catalog
) -> Draft:
    """What held the checkpoint back still does, and so does what a killed learner had found since."""
    newest = catalog.manifests[max(catalog.manifests)]
    held = next((each for each in (newest, checkpoint) if each.held_by not in (None, "catch_up")), None)
    model = replace(learner.export("checkpoint"), unfit=stored.unfit | newest.unfit)
    model.parts["dense"][LEVEL_OFFSET] = np.array([learner.restored_offset], np.float32)
    model.parts["rows"]["shared"] = stored.parts["rows"]["shared"]  # format 2 served these unrounded
    held_by, because = (held.held_by, held.held_because) if held else (None, None)
    return Draft("checkpoint", model, stream, checkpoint.events, held_by, because, checkpoint.traffic)


def _rewrite_status(store: Store, written: Manifest, standing: StandingErasures) -> None:
    """It keeps its time and its phase, or a learner that has died would seem alive."""
    if not ((status := store.read_status()) and standing.whole):
        return
    values = ForgottenValues(read_definition(written.definition)[0], [*standing.whole.values()])
    change = msgspec.structs.replace
    slices = tuple(each for each in status.quality.slices if not values.has_text(each.field, each.value))
    published = written.version if written.published else status.snapshots.published_version
    store.write_status(
        change(
            status,
            quality=change(status.quality, slices=slices),
            pricing={output: each.without(values.has_text) for output, each in status.pricing.items()},
            warnings=tuple(without_names(warning, values) for warning in status.warnings),
            suggested=without_values(status.suggested, values),
            snapshots=change(status.snapshots, version=written.version, published_version=published),
        )
    )
