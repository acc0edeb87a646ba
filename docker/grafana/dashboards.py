"""Writes the JSON that Grafana loads: python -m docker.grafana.dashboards"""

from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder

from docker.grafana.pipeline import PIPELINE
from docker.grafana.quality import QUALITY
from docker.grafana.serving import SERVING

FOLDER = Path(__file__).with_name("json")


def render() -> dict[Path, str]:
    encoder = JSONEncoder(indent=2, sort_keys=True)
    boards = {"quality": QUALITY, "pipeline": PIPELINE, "serving": SERVING}
    return {FOLDER / f"{name}.json": encoder.encode(board.build()) + "\n" for name, board in boards.items()}


if __name__ == "__main__":
    for path, text in render().items():
        path.write_text(text)
