"""Does the learner keep up, and where does its time go?"""

from docker.grafana.panels import board, figure, graph
from docker.grafana.queries import highest, quantiles, rate, reported_rate

_AT_A_GLANCE = [
    figure("Broker up", "bool_yes_no", "Whether the broker answers the learner.", highest("learner_broker_up"), (1, 2)),
    figure(
        "Lag",
        "s",
        "How far behind the end of the topic the learner reads. It should stay within seconds.",
        highest("learner_lag_seconds"),
        good=(0, 60),
    ),
    figure(
        "Breaker open",
        "bool_yes_no",
        "Open means that the click rate changed abruptly, and that the learner is skipping this traffic.",
        highest('learner_hold{reason="breaker"}'),
        good=(0, 1),
    ),
    figure(
        "Gate closed",
        "bool_yes_no",
        "Closed means that the newest snapshot failed its checks, and is not served.",
        highest('learner_hold{reason="gate"}'),
        good=(0, 1),
    ),
    figure(
        "Table fill",
        "percentunit",
        "The share of [table] memory_mb in use. A full table is normal: stale IDs then make room for new ones.",
        f"{highest('learner_table_ids')} / {highest('learner_table_capacity_ids')}",
    ),
    figure(
        "Checkpoint age",
        "s",
        "How much of the stream a crash now would make the learner read again.",
        f"time() - {highest('learner_checkpoint_timestamp_seconds')}",
    ),
]

_FLOW = [
    graph(
        "Events",
        "ops",
        "Learned falls below scored with [sampling] keep_negatives, or while the breaker skips.",
        {
            "scored": highest("learner_events_per_second"),
            "learned": reported_rate("learned_events_total"),
            "skipped": reported_rate("skipped_events_total"),
        },
    ),
    graph(
        "Time in each stage",
        "percentunit",
        "The share of the learner's time. Read includes waiting, so with no lag it is the room to spare.",
        {"{{stage}}": rate("learner_stage_seconds_total", by="stage")},
    ),
    graph(
        "Waiting for a transaction",
        "s",
        "How long a partition has stood behind another producer's open transaction. Learning waits with it.",
        {"longest wait": highest("learner_blocked_seconds")},
    ),
    graph(
        "Lag in messages",
        "short",
        "Messages not read yet. A level line is fine; a rising one means that the learner is too slow.",
        {"messages": highest("learner_lag_messages")},
    ),
    graph(
        "Lag in seconds",
        "s",
        "The same lag as time. The served model is at least this far behind the traffic.",
        {"lag": highest("learner_lag_seconds")},
    ),
    graph(
        "Rejected",
        "ops",
        "Messages and events that could not be used, by reason. A step up usually follows a producer's release.",
        {"{{reason}}": reported_rate("rejected_total", by="reason")},
    ),
    graph(
        "Memory",
        "bytes",
        "The learner's resident memory. It should level off once the table is full.",
        {"resident": highest("learner_process_resident_memory_bytes")},
    ),
]

_MODEL = [
    graph(
        "Admissions and evictions",
        "ops",
        "IDs that gain and lose a row. If evictions and logloss rise together, raise [table] memory_mb.",
        {"admitted": reported_rate("table_admissions_total"), "evicted": reported_rate("table_evictions_total")},
    ),
    graph(
        "Holds",
        "none",
        "1 while that reason keeps the served model still. All should be 0.",
        {"{{reason}}": highest("learner_hold", by="reason")},
    ),
    graph(
        "Snapshots",
        "opm",
        "Mostly deltas, at the pace of [store] every_seconds. None should fail or be held back by the gate.",
        {
            "{{kind}}": f"60 * {rate('learner_snapshots_total', by='kind')}",
            "held back": f"60 * {rate('learner_snapshots_held_back_total')}",
            "failed": f"60 * {rate('learner_snapshot_failures_total')}",
        },
    ),
    graph(
        "Writes to the store",
        "Bps",
        "The peaks are checkpoints and full snapshots. Each server reads much of this again.",
        {"written": rate("learner_snapshot_bytes_total")},
    ),
]

_JOIN = [
    graph(
        "Clicks",
        "ops",
        "Nearly all should be matched. A late click was learned as a non-click; an unmatched one has no impression.",
        {"{{outcome}}": reported_rate("join_clicks_total", by="outcome")},
    ),
    graph(
        "Delay from impression to click",
        "s",
        "[join] window_seconds should lie above p99.",
        quantiles(reported_rate("join_delay_seconds_bucket", by="le")),
    ),
    graph(
        "Waiting clicks",
        "short",
        "Clicks held until their impressions are read: about one window's worth.",
        {"waiting": highest("learner_join_waiting_clicks")},
    ),
    graph(
        "Click topic silent",
        "none",
        "1 while no clicks arrive, and the join holds impressions back so as not to learn them as non-clicks.",
        {"silent": highest("learner_join_clicks_silent")},
    ),
    graph(
        "Lateness of clicks",
        "s",
        "How long the join waits past a window for clicks that are delivered out of order. Learning is behind by it.",
        {"lateness": highest("learner_join_lateness_seconds")},
    ),
    graph(
        "Impressions with a reused ID",
        "ops",
        "It should be 0. They are not learned, since their clicks cannot be told apart.",
        {"left out": reported_rate("join_reused_impressions_total")},
    ),
]

_HISTORY = [
    graph(
        "Memory of history",
        "percentunit",
        "Shares of [table] history_mb. Full rows are normal. Once the waiting events fill theirs, some go uncounted.",
        {
            "rows": f"{highest('learner_history_rows')} / {highest('learner_history_capacity_rows')}",
            "waiting events": f"{highest('learner_history_waiting_events')} "
            f"/ {highest('learner_history_capacity_events')}",
        },
    ),
    graph(
        "Counts lost",
        "ops",
        "An evicted value counts as never shown. No event should go uncounted: raise [table] history_mb.",
        {
            "evicted values": rate("learner_history_evictions_total"),
            "uncounted events": rate("learner_history_uncounted_events_total"),
        },
    ),
]

_RANKS = [
    graph(
        "Tables by rank",
        "percentunit",
        "How full each rank's table is. Keys are hashes, so the lines should lie together.",
        {
            "rank {{rank}}": f"{highest('learner_rank_table_ids', by='rank')} "
            f"/ {highest('learner_rank_table_capacity_ids', by='rank')}"
        },
    ),
    graph(
        "Time spent waiting, by rank",
        "percentunit",
        "Within steps. If one waits far less than the others, they wait for it. If all wait, the network is the limit.",
        {"rank {{rank}}": rate("learner_rank_waiting_seconds_total", by="rank")},
    ),
]

PIPELINE = board(
    "pipeline",
    "onnstream 2: pipeline",
    {
        "At a glance": _AT_A_GLANCE,
        "Flow": _FLOW,
        "Table and snapshots": _MODEL,
        "Join (needs [join])": _JOIN,
        "History (needs [features] history)": _HISTORY,
        "Ranks (needs several devices)": _RANKS,
    },
)
