"""Scores and their protocol in words, for the terminal and the report alike."""

from typing import Any

REFITTED = "These scores are of the model before it was refitted on all rows."
TRAINED_ON = "The scores may be of cases that were trained on."
_SPLITS = {
    "last": "each user's last event is the test and the one before it validation, so other "
    "users' later events can be in training",
    "time": "cut in time",
    "file order": "cut in file order",
}


def score_rows(metrics: dict[str, Any]) -> list[list[str]]:
    """A heading, and then the model's scores and the baselines', with their intervals."""
    intervals, model = metrics["intervals"], metrics["model"]
    rows = [(model, metrics["test"], intervals["test"])]
    rows += [
        (name, own, intervals["baselines"][name]) for name, own in metrics["baselines"].items()
    ]
    for part in ("new_items", "validation"):
        if part in metrics:
            rows.append((f"({model} on {part.replace('_', ' ')})", metrics[part], intervals[part]))
    table = [["test, with 95% intervals", *metrics["test"]]]
    for name, values, spans in rows:
        cells = (f"{values[m]:.4f} [{spans[m][0]:.3f}, {spans[m][1]:.3f}]" for m in values)
        table.append([name, *cells])
    return table


def protocol_lines(facts: dict[str, Any]) -> list[str]:
    since = f", test from {facts['test_from']}" if "test_from" in facts else ""
    split = _SPLITS.get(facts["split"], facts["split"])
    lines = [f"Split: {split}{since}. {facts['test_cases']:,} test cases."]
    lines += [TRAINED_ON] * facts.get("trained_on", False)
    if actions := facts.get("actions"):
        numbered = (f"_{at} is for {own}" for at, own in enumerate(actions[1:], 2))
        lines.append("; ".join([f"The first scores are for {actions[0]}", *numbered]) + ".")
    if "seen" in facts:
        seen = "excluded" if facts["seen"] == "exclude" else "allowed"
        lines.append(
            f"Each target is ranked against all {facts['items_ranked']:,} items, with seen items "
            f"{seen}, and loses ties."
        )
    counts = {
        "targets_not_in_training": "targets never occur in training, and count as misses.",
        "new_item_cases": "of those are ranked by their attributes in the row for new items.",
        "targets_excluded_as_seen": "targets are excluded as seen, and count as misses.",
        "empty_histories": "cases have no known history, and are ranked by popularity.",
    }
    lines += [f"{facts[name]:,} {text}" for name, text in counts.items() if facts.get(name)]
    if facts.get("uses_target_time"):
        lines.append("The model is told the target's time, as the time of the request.")
    if share := facts.get("tied_target_share"):
        order = "file order" if facts["ties"] == "file" else "a seeded random order"
        lines.append(f"{share:.1%} of targets share their time with the event before, in {order}.")
    return lines
