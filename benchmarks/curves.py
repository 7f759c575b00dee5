"""A plot of validation NDCG@10 against seconds."""

import math

import jinja2

COLOURS = ("#2a74c9", "#d98a2b", "#3f9d6b", "#8a8a8a")
LEFT, RIGHT, TOP, BOTTOM = 60, 620, 20, 290
SVG = """\
<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 340" width="640"
     style="font: 13px sans-serif" fill="#333" text-anchor="middle">
<rect width="640" height="340" fill="white"/>
{% for score in scores %}
<line x1="{{ left }}" x2="{{ right }}" y1="{{ y(score) }}" y2="{{ y(score) }}" stroke="#ddd"/>
<text x="{{ left - 8 }}" y="{{ y(score) + 4 }}" text-anchor="end">{{ "%.2f" % score }}</text>
{% endfor %}
{% for time in times %}
<text x="{{ x(time) }}" y="{{ bottom + 18 }}">{{ time }}</text>
{% endfor %}
<text x="{{ (left + right) // 2 }}" y="{{ bottom + 40 }}">validation NDCG@10 against seconds</text>
{% for (name, curve), colour in series %}
<polyline points="{% for time, score in curve %}{{ x(time) }},{{ y(score) }} {% endfor %}"
          fill="none" stroke="{{ colour }}" stroke-width="2"/>
{% for time, score in curve %}
<circle cx="{{ x(time) }}" cy="{{ y(score) }}" r="3" fill="{{ colour }}"/>
{% endfor %}
<text x="{{ right - 8 }}" y="{{ bottom - 18 * loop.revindex }}" text-anchor="end"
      fill="{{ colour }}">{{ name }}</text>
{% endfor %}
</svg>
"""


def plot(curves: dict[str, list[list[float]]]) -> str:
    seconds, scores = zip(*(point for curve in curves.values() for point in curve), strict=True)
    widest = 30 * math.ceil(max(seconds) / 30)
    twentieths = math.ceil(max(scores) * 20)
    template = jinja2.Template(SVG, autoescape=True, trim_blocks=True, keep_trailing_newline=True)
    return template.render(
        series=list(zip(curves.items(), COLOURS, strict=False)),
        times=range(0, widest + 1, 30 * math.ceil(widest / 300)),
        scores=[step / 20 for step in range(twentieths + 1)],
        x=lambda time: round(LEFT + time / widest * (RIGHT - LEFT)),
        y=lambda score: round(BOTTOM + 20 * score / twentieths * (TOP - BOTTOM)),
        left=LEFT,
        right=RIGHT,
        bottom=BOTTOM,
    )
