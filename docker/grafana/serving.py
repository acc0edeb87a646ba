"""Do the servers answer quickly, from a fresh model?"""

from docker.grafana.panels import board, figure, graph
from docker.grafana.queries import highest, quantiles, rate

_REQUESTS = rate("predict_requests_total")
_ROWS = f"scalar({rate('predict_candidates_total')})"
_LATENCY = quantiles(rate("predict_seconds_bucket", by="le"))
_FAILED = rate('predict_requests_total{code=~"429|5.."}')
_CHOICES, _EXPLORED, _GREEDY, _CHOSEN = (
    rate(f"choose_{counter}_total", by="name") for counter in ("choices", "explored", "greedy_clicks", "chosen_clicks")
)

_AT_A_GLANCE = [
    figure("Requests", "reqps", "Calls to /predict and /choose, over all servers.", _REQUESTS),
    figure(
        "Failed",
        "percentunit",
        "The share of requests refused for overload or failed in the server. It should be 0.",
        f"{_FAILED} / {_REQUESTS}",
        good=(0, 0.01),
    ),
    figure(
        "Latency, p99",
        "s",
        "Time in the server, which has to fit in the auction's deadline.",
        _LATENCY["p99"],
        good=(0, 0.02),
    ),
    figure("Servers ready", "none", "Servers that have a model loaded.", "sum(onnstream_model_loaded)"),
    figure(
        "Store reachable",
        "bool_yes_no",
        "No if any server cannot read the store or load its snapshots. It goes on serving the model that it has.",
        "min(onnstream_store_up)",
        good=(1, 2),
    ),
    figure(
        "Damaged snapshots",
        "none",
        "Newer snapshots that a server passes over because they are not whole. It should be 0.",
        highest("store_damaged_snapshots"),
        good=(0, 1),
    ),
]

_TRAFFIC = [
    graph(
        "Requests by status",
        "reqps",
        "429 is overload and 503 is no model. Other 4xx are the caller's mistakes.",
        {"{{code}}": rate("predict_requests_total", by="code")},
    ),
    graph("Latency", "s", "It rises with the candidates in a request, and with load.", _LATENCY),
    graph(
        "Candidates scored",
        "ops",
        "The real load on each server. Uneven lines point at the load balancer.",
        {"{{instance}}": rate("predict_candidates_total", by="instance")},
    ),
    graph(
        "Model age",
        "s",
        "A sawtooth that drops at each reload. A line that keeps rising is a server stuck on an old model.",
        {"{{instance}}": highest("model_age_seconds", by="instance")},
    ),
]

_FIELDS = [
    graph(
        "Missing values",
        "percentunit",
        "The share of rows that lack each field. A jump means that callers stopped sending it.",
        {"{{field}}": f"{rate('predict_missing_values_total', by='field')} / {_ROWS}"},
    ),
    graph(
        "Unknown values",
        "percentunit",
        "The share of rows whose ID the model has no row for. A jump means that the field's format changed.",
        {"{{field}}": f"{rate('predict_unknown_values_total', by='field')} / {_ROWS}"},
    ),
    graph(
        "Unknown fields",
        "reqps",
        "Requests that hold a name the model lacks. With a jump in missing values, a field was renamed.",
        {"{{field}}": rate("predict_unknown_fields_total", by="field")},
    ),
    graph(
        "Model version",
        "none",
        "All servers should climb together. Level lines mean a hold, or no traffic.",
        {"{{instance}}": highest("model_version", by="instance")},
    ),
]

_CHOOSING = [
    graph(
        "Choices that explored",
        "percentunit",
        "The share of choices that passed over the best candidate. It rises when new ads arrive, and then falls.",
        {"{{name}}": f"{_EXPLORED} / {_CHOICES}"},
    ),
    graph(
        "Cost of exploring",
        "percentunit",
        "The share of expected clicks given up, against always choosing the best. With values it can be under 0.",
        {"{{name}}": f"1 - {_CHOSEN} / {_GREEDY}"},
    ),
]

_BY_MODEL = [
    graph(
        "Answers by model",
        "reqps",
        "Requests that each model has scored or chosen for. In an A/B test they should follow your split.",
        {"{{name}}": rate("model_answers_total", by="name"), "{{name}}, choices": _CHOICES},
    ),
    graph(
        "Age of listed models",
        "s",
        "Each of [serve] models, on the server where it is oldest. A test is fair only while all are fresh.",
        {"{{name}}": highest("listed_model_age_seconds", by="name")},
    ),
]

SERVING = board(
    "serving",
    "onnstream 3: serving",
    {
        "At a glance": _AT_A_GLANCE,
        "Traffic": _TRAFFIC,
        "Inputs and model": _FIELDS,
        "Choosing": _CHOOSING,
        "A/B tests": _BY_MODEL,
    },
)
