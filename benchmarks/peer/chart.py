"""The speed-ups as a bar chart in SVG."""

import statistics
from html import escape

LABELS, BARS, VALUES, ROW, TOP = 290, 420, 50, 22, 34  # in pixels


def speed_up_chart(speed_ups: dict[str, float], device: str) -> str:
    scale = BARS / max(1, *speed_ups.values())
    width, height = LABELS + BARS + VALUES, TOP + ROW * (len(speed_ups) + 1)
    mean = statistics.geometric_mean(speed_ups.values())
    title = f"Speed-up over PyTorch's best on {device}: geometric mean {mean:.2f}×"
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="12">',
        f'<rect width="{width}" height="{height}" fill="white"/>',
        f'<text x="8" y="20" font-size="14" font-weight="bold">{escape(title)}</text>',
    ]
    for row, (name, speed_up) in enumerate(speed_ups.items()):
        y, length = TOP + ROW * row, scale * speed_up
        colour = "#c26a1b" if name.endswith("train") else "#2f6db5"
        parts += [
            f'<text x="{LABELS - 8}" y="{y + 13}" text-anchor="end">{escape(name)}</text>',
            f'<rect x="{LABELS}" y="{y}" width="{length:.1f}" height="{ROW - 5}" fill="{colour}"/>',
            f'<text x="{LABELS + length + 6:.1f}" y="{y + 13}">{speed_up:.2f}×</text>',
        ]
    level, bottom = LABELS + scale, height - ROW
    parts += [
        f'<path d="M{level:.1f} {TOP - 4}V{bottom}" stroke="black" stroke-dasharray="3 3"/>',
        f'<text x="{level:.1f}" y="{bottom + 14}" text-anchor="middle">PyTorch</text>',
    ]
    return "\n".join([*parts, "</svg>\n"])
