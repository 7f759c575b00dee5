"""A plot of validation NDCG@10 against seconds."""

import math

from recpod.evaluation.report.markup import tag

COLOURS = ("#2a74c9", "#d98a2b", "#3f9d6b", "#8a8a8a")
LEFT, RIGHT, TOP, BOTTOM = 60, 620, 20, 290


def plot(curves: dict[str, list[list[float]]]) -> str:
    seconds, scores = zip(*(point for curve in curves.values() for point in curve), strict=True)
    widest, highest = 30 * math.ceil(max(seconds) / 30), math.ceil(max(scores) * 20)

    def place(time: float, score: float) -> tuple[int, int]:
        across, up = time / widest, 20 * score / highest
        return round(LEFT + across * (RIGHT - LEFT)), round(BOTTOM + up * (TOP - BOTTOM))

    def label(text: object, x: int, y: int, anchor: str = "middle", fill: str = "#333") -> str:
        return tag("text", text, x=x, y=y, fill=fill, style=f"text-anchor: {anchor}")

    parts = [tag("rect", width=640, height=340, fill="white")]
    for score in (step / 20 for step in range(highest + 1)):
        y = place(0, score)[1]
        parts += [tag("line", x1=LEFT, x2=RIGHT, y1=y, y2=y, stroke="#ddd")]
        parts += [label(f"{score:.2f}", LEFT - 8, y + 4, "end")]
    times = range(0, widest + 1, 30 * math.ceil(widest / 300))
    parts += [label(time, place(time, 0)[0], BOTTOM + 18) for time in times]
    parts += [label("validation NDCG@10 against seconds", (LEFT + RIGHT) // 2, BOTTOM + 40)]
    for at, ((name, curve), colour) in enumerate(zip(curves.items(), COLOURS, strict=False)):
        points = [place(*point) for point in curve]
        path = " ".join(f"{x},{y}" for x, y in points)
        parts += [tag("polyline", points=path, fill="none", stroke=colour, style="stroke-width: 2")]
        parts += [tag("circle", cx=x, cy=y, r=3, fill=colour) for x, y in points]
        parts += [label(name, RIGHT - 8, BOTTOM - 18 * (len(curves) - at), "end", colour)]
    frame = {"xmlns": "http://www.w3.org/2000/svg", "viewBox": "0 0 640 340", "width": 640}
    return tag("svg", parts, style="font: 13px sans-serif", **frame) + "\n"
