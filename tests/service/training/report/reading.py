"""Writes a report, and reads it in the browser as a person would."""

import re

import numpy as np
import pyarrow
import pyarrow.csv

from tests.support.commands import call
from tests.support.processes import write_config

START = 1_700_000_000


def save_log(folder, columns, features, **sections):
    pyarrow.csv.write_csv(pyarrow.table(columns), folder / "log.csv")
    write_config(folder, features=features, table={"memory_mb": 16}, **sections)


def show_report(page, folder, *options, file="log.csv", status=0):
    """Also checks that it fits a phone and a desk."""
    done = call(folder, "train", file, "--report", "report.html", *options, status=status)
    page.goto((folder / "report.html").as_uri())
    assert not re.search(r"\b(nan|inf|None)\b", page.content())
    for width in (390, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(_FLAWS) == []
    return done


_FLAWS = """() => {
  const box = each => each.getBoundingClientRect(), flaws = [];
  const shown = selector => [...document.querySelectorAll(selector)].filter(each => each.checkVisibility());
  if (document.documentElement.scrollWidth > innerWidth) flaws.push("it scrolls sideways");
  const labels = shown("svg text").filter(each => box(each).width);
  for (const each of [...labels, ...shown("td")])
    if (box(each).left < 0 || box(each).right > innerWidth) flaws.push(`${each.textContent} is off the screen`);
  labels.forEach((each, place) => {
    if (parseFloat(getComputedStyle(each).fontSize) * each.ownerSVGElement.getScreenCTM().a < 11)
      flaws.push(`${each.textContent} is too small`);
    for (const other of labels.slice(0, place)) {
      const [a, b] = [box(each), box(other)];
      if (a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom)
        flaws.push(`${each.textContent} overprints ${other.textContent}`);
    }
  });
  return flaws;
}"""


def notices(page):
    return page.locator("#notices li").all_inner_texts()


def notice_with(page, words):
    (text,) = [text for text in notices(page) if words in text]
    return text


def marked(page, chart, words):
    """Where the chart marks the notice that has these words, in shares of its width."""
    number = re.match(r"\d+", notice_with(page, words))[0]
    line = page.locator(f'{chart} a[href="#notice-{number}"] line').first
    assert page.locator(f"#notice-{number}").is_visible()
    return tuple(float(line.get_attribute(end).rstrip("%")) / 100 for end in ("x1", "x2"))


def drawn(page, chart, style="first"):
    """A line's points: their places in shares of the width, and their heights as the axis gives them."""
    plot = page.locator(f"{chart} .plot")
    ticks = [
        float(text.rstrip("%")) / (100 if "%" in text else 1) for text in plot.locator("> text").all_text_contents()
    ]
    path = plot.locator(f"path.{style}").get_attribute("d")
    x, y = np.array(re.findall(r"[ML]([\d.]+) (-?[\d.]+)", path), float).T
    return x / 100, ticks[-1] - y / float(plot.get_attribute("height")) * (ticks[-1] - ticks[0])


def rows_of(page, table):
    return page.locator(f"{table} tr:has(td)").evaluate_all(
        "all => all.map(row => [...row.cells].map(c => c.textContent))"
    )
