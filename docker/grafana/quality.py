"""Is the model learning, fresh and calibrated?"""

from docker.grafana.panels import Panel, bars, board, figure, graph, listing
from docker.grafana.queries import highest, reported, reported_rate

_AT_A_GLANCE = [
    figure(
        "Normalised entropy",
        "none",
        "Logloss over that of a constant prediction. Under 1 the model knows something; lower is better.",
        reported("normalized_entropy"),
        good=(0, 1),
    ),
    figure(
        "Predicted / observed",
        "none",
        "Predicted over observed clicks. Above 1 the model overbids, and below 1 it underbids.",
        reported("calibration"),
        good=(0.8, 1.25),
    ),
    figure(
        "Model age",
        "s",
        "The age of the oldest model in service. It should stay near [store] every_seconds.",
        highest("model_age_seconds"),
        good=(0, 300),
    ),
    figure(
        "Holds",
        "none",
        "How many of pin, gate, breaker, warning and catch-up keep the served model still. It should be 0.",
        f"sum({highest('progressive_hold', by='reason')})",
        good=(0, 1),
    ),
    figure(
        "Age of these figures",
        "s",
        "Time since the learner last reported. If it grows, the rest of this dashboard is frozen.",
        highest("progressive_age_seconds"),
        good=(0, 300),
    ),
    figure("Events", "ops", "Events scored each second, counted once for all servers.", reported_rate("events_total")),
]

_LOSS = [
    graph(
        "Logloss",
        "none",
        "The model should stay below the constant. Both sink if clicks are lost, so lower is not always better.",
        {"model": reported("logloss"), "constant": reported("constant_logloss")},
    ),
    graph(
        "Normalised entropy and AUC",
        "none",
        "Neither moves much with the click rate. Entropy should fall and AUC rise; 1 and 0.5 mean guessing.",
        {"normalised entropy": reported("normalized_entropy"), "AUC": reported("auc")},
    ),
]

_DATA = [
    graph(
        "Warnings",
        "none",
        "Above 0, the model is learning something suspect. The learner's log names the value and when it began.",
        {
            "{{kind}} {{field}} ({{output}})": f"{highest('progressive_warning', by='kind, field, output')} > 0 "
            f"or on (kind, output) {highest('progressive_warning', by='kind, output')}"
        },
    ),
    graph(
        "Events with no value",
        "percentunit",
        "The ten fields that are most often empty. A step up means that a producer has stopped sending one.",
        {
            "{{field}}": f"topk(10, {reported_rate('missing_values_total', by='field')} "
            f"/ on () group_left {reported_rate('events_total')})"
        },
    ),
]

_CALIBRATION = [
    graph(
        "Click rate",
        "percentunit",
        "The two lines should lie on each other. A sudden step in the observed one suggests broken click tracking.",
        {
            "predicted": f"{reported_rate('predicted_clicks_total')} / {reported_rate('weight_total')}",
            "observed": f"{reported_rate('clicks_total')} / {reported_rate('weight_total')}",
        },
    ),
    bars(
        "Calibration curve",
        "percentunit",
        "Recent events, grouped by score up to the bound shown. The two bars of a group should be equally high.",
        "upper",
        {
            name: f"{reported(f'bin_{name}_ctr', by='upper')} and {reported('bin_weight', by='upper')} >= 100"
            for name in ("predicted", "observed")
        },
    ),
]


def _at_stake(outcomes: str, output: str) -> Panel:
    """Over the dashboard's own period, for the values that were listed at any time in it."""
    predicted, observed = (
        f"avg by (field, value) (increase(onnstream_progressive_value_{name}_total[$__range]))"
        for name in (f"predicted_{outcomes}", outcomes)
    )
    was_listed = f'max_over_time(onnstream_progressive_mispriced_rank{{output="{output}"}}[$__range])'
    return listing(
        f"{outcomes.capitalize()} at stake in this period",
        "The values that were on the list at any time in the dashboard's period, summed over all of that period.",
        {
            name: f"round({query}) and on (field, value) {was_listed}"
            for name, query in (
                ("predicted less observed", f"{predicted} - {observed}"),
                ("predicted", predicted),
                ("observed", observed),
            )
        },
        width=12,
    )


_MISPRICED = [
    listing(
        "Most surely mispriced now",
        "Above 1, the value is overbid. Chance alone seldom lists one. For cvr, read conversions in place of clicks.",
        {
            heading: reported(f"mispriced_{name}", by="output, field, value")
            for name, heading in (
                ("rank", "rank"),
                ("ratio", "predicted / observed"),
                ("low", "at least"),
                ("high", "at most"),
                ("excess", "clicks at stake"),
                ("among", "span judged, in clicks"),
            )
        },
    ),
    _at_stake("clicks", "ctr"),
    _at_stake("conversions", "cvr"),
    graph(
        "Mispriced values",
        "none",
        "How many are surely mispriced. If most are at once, look at the click rate of the whole traffic.",
        {"{{output}}": reported("mispriced_values", by="output")},
    ),
    graph(
        "Traffic whose value has no counters",
        "percentunit",
        "It cannot be listed. Above 0, the field has had more values than [monitor] max_values.",
        {"{{field}} ({{output}})": reported("uncounted_share", by="field, output")},
    ),
]

_LOGGED = [
    graph(
        "Logloss of the logged scores",
        "none",
        "The scores that were really bid on, beside the learner's. The gap is what delay, or another model, costs.",
        {"logged": reported("logged_logloss"), "learner": reported("logloss")},
    ),
    graph(
        "Predicted / observed of the logged scores",
        "none",
        "Both should stay near 1. If only the logged line strays, requests and events differ in their features.",
        {"logged": reported("logged_calibration"), "learner": reported("calibration")},
    ),
]

_CONVERSIONS = [
    graph(
        "State of cvr",
        "none",
        "All should be 0. An unfit cvr is served as null, and a held one stays as it was before a warning's change.",
        {name: highest(f"progressive_conversion_{name}") for name in ("unfit", "held", "silent")},
    ),
    graph(
        "How far cvr is behind",
        "s",
        "Outcomes are learned once the feed has had time to deliver them. A growing gap is a hold or a silence.",
        {
            "learned until, ago": f"time() - {reported('conversion_learned_until_timestamp_seconds')}",
            "the feed's lateness": reported("conversion_lateness_seconds"),
        },
    ),
    graph(
        "Predicted / observed conversions",
        "none",
        "Both should stay near 1. The first reacts within minutes; the second judges scores that are a window old.",
        {"so far": reported("conversion_calibration_so_far"), "closed windows": reported("conversion_calibration")},
    ),
    graph(
        "Logloss of cvr",
        "none",
        "Of the clicks whose window has closed, by their score at the click. It is absent until one has.",
        {"model": reported("conversion_logloss"), "constant": reported("conversion_constant_logloss")},
    ),
    graph(
        "Conversions by delay",
        "percentunit",
        "The share that comes within each delay. If much comes in the last half, the window may be too short.",
        {"{{seconds}} s": reported("conversion_share_by_delay", by="seconds")},
    ),
    graph(
        "Conversions by outcome",
        "ops",
        "Most should be matched. Many unmatched ones suggest another ID, and none at all a feed that has stopped.",
        {"{{outcome}}": reported_rate("conversion_messages_total", by="outcome")},
    ),
]

_SHADOWS = [
    graph(
        "Logloss less that of the model in service",
        "none",
        "On the traffic that both have scored. A model is better once the high end of its interval is under 0.",
        {
            f"{{{{name}}}}{legend}": highest(f"shadow_logloss_difference{end}", by="name")
            for legend, end in (("", ""), (", low", "_low"), (", high", "_high"))
        },
    ),
    graph(
        "Predicted / observed by model",
        "none",
        "Each should stay near 1. A promotion moves the bids by the ratio of the two lines.",
        {"{{name}}": highest("shadow_calibration", by="name")},
    ),
]

QUALITY = board(
    "quality",
    "onnstream 1: model quality",
    {
        "At a glance": _AT_A_GLANCE,
        "Is the data sound?": _DATA,
        "Loss": _LOSS,
        "Calibration": _CALIBRATION,
        "Who is mispriced? (needs [monitor] fields)": _MISPRICED,
        "Scores that were bid on (needs [features] logged_ctr)": _LOGGED,
        "Conversions (needs [conversions])": _CONVERSIONS,
        "Models in the shadow (needs `learn --name`)": _SHADOWS,
    },
)
