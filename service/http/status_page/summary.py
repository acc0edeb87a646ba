"""The JSON that the page polls."""

from typing import Literal

from msgspec import Struct, structs

from onnstream.model.encoding.settings import FeatureSettings
from onnstream.model.state import Output
from onnstream.model.validation.metrics import Metrics, Quality
from onnstream.service.http.model_info import ModelInfo
from onnstream.service.http.status_page.charts import LossPoint, calibration_curve, loss_curve
from onnstream.service.http.status_page.notices.notice import Notice, Tone
from onnstream.service.http.status_page.situation import LearnerState, Situation
from onnstream.service.http.status_page.verdict import notices_of, verdict_on
from onnstream.service.mispricing import PricingTable, pricing_table
from onnstream.stream.status import ConversionStatus, Status, spell_time, spell_waiting
from onnstream.stream.store.standings import ModelStanding, OutputStanding

_TRUE_CTR = "true_ctr"  # the simulator's name for its own probabilities; importing it would load Arrow into a server


class FormField(Struct):
    name: str
    kind: Literal["category", "number", "list"]
    default: object  # what an empty box stands for, if anything


class ModelSummary(Struct):
    version: int
    created: float  # tells two models with one version number apart
    age_seconds: float
    pinned: bool
    logged_is_floor: bool
    fields: list[FormField]
    suggested: dict[str, tuple[str, ...]]  # by field, values to try
    history: list[str]  # the entries' names, which are inputs that no request gives
    name: str | None  # where the store has several
    gives_ctr: bool
    gives_cvr: bool
    cvr_unfit_because: str | None


class ConversionSummary(Struct):
    window_seconds: float
    waiting_clicks: int
    calibration_so_far: float | None
    logloss: float | None  # these are of the clicks whose window has closed
    constant_logloss: float | None
    calibration: float | None
    rates_by_delay: list[tuple[float, float]]
    shares_by_delay: list[tuple[float, float]]
    unfit_because: str | None
    held_by: tuple[str, ...]
    lateness_seconds: float
    learned_until: str | None


class Rival(Struct):
    """One of the store's models, against the one in service."""

    name: str
    is_running: bool | None  # unknown while the store cannot be read
    is_held: bool
    outputs: dict[Output, OutputStanding]


class ChoiceSummary(Struct):
    """What one model has chosen since this server started."""

    name: str
    choices: int
    explored: float  # their share
    cost: float  # the share of the top scores' expected clicks that was given up; under 0 where values outweigh them


class LearnerSummary(Struct):
    state: LearnerState
    output: Output  # that the figures are of. For `cvr`, events are clicks whose window has closed
    age_seconds: float  # since the latest event was scored
    event_time: str | None  # of the latest event
    event_age_seconds: float | None
    events: int
    events_per_second: float
    lag_messages: int | None
    recent_events: int
    recent_clicks: int | None  # unknown where events have weights
    logloss: float | None
    constant_logloss: float | None
    logged_logloss: float | None
    auc: float | None
    calibration: float | None
    predicted_ctr: float | None
    observed_ctr: float | None
    history: list[LossPoint]
    calibration_curve: list[tuple[float | None, float | None]]  # predicted, observed
    conversions: ConversionSummary | None
    pricing: list[PricingTable]  # for each output, where any field is monitored


class Summary(Struct):
    verdict: str
    tone: Tone
    notices: list[Notice]
    warnings: list[str]  # the notices' words alone, for scripts
    not_yet_judged: str | None  # the checks of the guard that wait for more traffic, in words
    store_lost: bool
    model: ModelSummary | None
    learner: LearnerSummary | None
    models: list[Rival]
    listed: dict[str, int | None]  # the version of each of `[serve] models`
    choices: list[ChoiceSummary]


def summarise(situation: Situation) -> Summary:
    notices = notices_of(situation)
    return Summary(
        *verdict_on(situation, notices),
        notices=notices,
        warnings=[notice.text for notice in notices],
        not_yet_judged=spell_waiting(situation.status.waiting_checks) if situation.status else None,
        store_lost=situation.store_lost,
        model=_model_summary(situation, situation.model) if situation.model else None,
        learner=_learner_summary(situation, situation.status) if situation.status else None,
        models=[_rival(situation, each) for each in situation.standings],
        listed={name: None if isinstance(each, str) else each.version for name, each in situation.listed.items()},
        choices=[
            ChoiceSummary(
                name,
                round(counts["choices"]),
                counts["explored"] / counts["choices"],
                1 - counts["chosen_clicks"] / counts["greedy_clicks"],
            )
            for name, counts in sorted(situation.counts.items())
            if counts["choices"] and counts["chosen_clicks"] and counts["greedy_clicks"]
        ],
    )


def _rival(situation: Situation, standing: ModelStanding) -> Rival:
    """The status of the model in service is fresher than its standing, and the page must not contradict itself."""
    is_own = situation.status and standing.name == situation.name
    is_running = situation.learner_runs if is_own else situation.now <= standing.running_until
    return Rival(standing.name, None if situation.store_lost else is_running, bool(standing.holds), standing.outputs)


def _model_summary(situation: Situation, model: ModelInfo) -> ModelSummary:
    return ModelSummary(
        version=model.version,
        created=model.created,
        age_seconds=model.age_seconds,
        pinned=model.version == situation.offer.pinned,
        logged_is_floor=model.features.logged_ctr == _TRUE_CTR,
        fields=_form_fields(model.features),
        suggested=situation.status.suggested if situation.status else {},
        history=list(model.features.history_entries),
        name=model.name,
        gives_ctr=model.features.label is not None,
        gives_cvr=model.conversion_window_seconds is not None,
        cvr_unfit_because=model.cvr_unfit_because,
    )


def _form_fields(features: FeatureSettings) -> list[FormField]:
    return [
        FormField(
            name,
            "category" if name in features.categorical else "list" if name in features.multi_valued else "number",
            features.defaults.get(name),
        )
        for name in features.fields
    ]


def _learner_summary(situation: Situation, status: Status) -> LearnerSummary:
    output, quality = _quality_to_show(status)
    recent, event_time = quality.recent, status.event_time
    return LearnerSummary(
        state=situation.learner,
        output=output,
        age_seconds=max(situation.status_age, situation.now - (status.scored_time or status.time)),
        event_time=None if event_time is None else spell_time(event_time),
        event_age_seconds=None if event_time is None else situation.now - event_time,
        events=round(status.quality.lifetime.events) or status.events,
        events_per_second=status.events_per_second if situation.learner_runs else 0.0,
        lag_messages=status.source.lag_messages if situation.learner_runs else None,
        recent_events=round(recent.events),
        recent_clicks=round(recent.clicks) if recent.weight == recent.events else None,
        logloss=recent.logloss,
        constant_logloss=recent.constant_logloss,
        logged_logloss=quality.logged_recent.logloss,
        auc=recent.auc,
        calibration=recent.calibration,
        predicted_ctr=recent.predicted_ctr,
        observed_ctr=recent.observed_ctr,
        history=loss_curve(quality),
        calibration_curve=calibration_curve(quality),
        conversions=_conversion_summary(status.conversions) if status.conversions else None,
        pricing=[pricing_table(*each) for each in status.pricing.items()],
    )


def _quality_to_show(status: Status) -> tuple[Output, Quality]:
    cvr = status.conversions
    if not cvr or status.quality.lifetime.events or not (status.events or cvr.quality):
        return "ctr", status.quality
    if cvr.quality and cvr.quality.recent.events:
        return "cvr", cvr.quality
    return "cvr", Quality(recent=Metrics(**structs.asdict(cvr.recent)))  # all that an older release measured


def _conversion_summary(status: ConversionStatus) -> ConversionSummary:
    return ConversionSummary(
        window_seconds=status.window_seconds,
        waiting_clicks=status.waiting_clicks,
        calibration_so_far=status.calibration_so_far,
        logloss=status.recent.logloss,
        constant_logloss=status.recent.constant_logloss,
        calibration=status.recent.calibration,
        rates_by_delay=status.rates_by_delay,
        shares_by_delay=status.shares_by_delay,
        unfit_because=status.unfit_because,
        held_by=status.held_by,
        lateness_seconds=status.lateness_seconds,
        learned_until=None if status.learned_until is None else spell_time(status.learned_until),
    )
