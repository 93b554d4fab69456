"""Colour parsing, and default class colours that are conventional for their names and distinct from each other."""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
from PIL import ImageColor

Color = tuple[int, int, int]

#: The 18 class groups of Houthooft's agricultural vehicle dataset, in the paper's order.
FARM_COLORS = {
    "person": "#ff2d55",
    "tractor": "#0a3fd1",
    "harvester": "#ffe600",
    "implement": "#8e44ad",
    "moving object": "#ff7a00",
    "nonmoving object": "#00d5d5",
    "power pole": "#7a0019",
    "fence/hedge": "#a9a35c",
    "tree/shrubbery": "#14632b",
    "public road": "#55585e",
    "farm road": "#c9b8a8",
    "harvested untilled area": "#d9a441",
    "unharvested area": "#7ac943",
    "tilled area": "#6b4423",
    "swath": "#f5eea0",
    "building": "#e58fc2",
    "water": "#1f78b4",
    "sky": "#9fd8ff",
}
# Weeds are orange rather than green, so that they stand out from the crop.
_KEYWORDS_BY_COLOR = {
    "#ff2d55": "person people human pedestrian worker rider cyclist bicyclist",
    "#0a3fd1": "vehicle car truck bus tractor",
    "#8e44ad": "implement trailer animal cow cattle sheep horse dog deer",
    "#ff7a00": "weed obstacle",
    "#a9a35c": "fence hedge",
    "#14632b": "tree forest bush shrub shrubbery vegetation",
    "#55585e": "road asphalt street background",
    "#c9b8a8": "trail track path gravel pavement sidewalk rock stone",
    "#d9a441": "straw stubble hay bale sand wheat barley",
    "#7ac943": "crop plant leaf leaves grass soy soybean maize corn beet rice potato cotton carrot vine",
    "#6b4423": "soil ground dirt earth mud trunk",
    "#e58fc2": "building house barn wall",
    "#1f78b4": "water puddle river pond lake",
    "#9fd8ff": "sky",
}
_COLOR_BY_KEYWORD = {
    keyword: color for color, keywords in _KEYWORDS_BY_COLOR.items() for keyword in keywords.split()
} | FARM_COLORS
# A name without a keyword avoids the colours of void, white, people, crops, soil and sky.
_RESERVED_COLORS = "#000000", "#ffffff", "#ff2d55", "#7ac943", "#6b4423", "#9fd8ff"
# The Oklab distance at which two regions are easy to distinguish.
_MIN_DISTANCE = 0.13
# Lightness has a low weight, so a substitute for a conventional colour keeps its hue.
_OKLAB_WEIGHTS = 0.4, 1, 1


def choose_colors(names: Sequence[str], used_colors: Iterable[Color] = ()) -> list[Color]:
    """Choose a colour for each name. A colour does not depend on the names that follow it.

    Args:
        names: Class names.
        used_colors: Colours that the results must differ from.

    Returns:
        An RGB colour for each name.

    Example:
        >>> [format_hex_color(color) for color in choose_colors(["bare soil", "sky"])]
        ['#6b4423', '#9fd8ff']
    """
    candidates, candidates_oklab = _get_candidate_colors()
    used_oklab = _convert_to_oklab([(0, 0, 0), *used_colors])
    reserved_oklab = _convert_to_oklab(list(map(parse_color, _RESERVED_COLORS)))
    distance_to_used = _compute_min_distances(candidates_oklab, used_oklab)
    distance_to_reserved = _compute_min_distances(candidates_oklab, reserved_oklab)
    colors = []
    for name in names:
        conventional_color = _get_conventional_color(name)
        if conventional_color is None:
            color = to_color(candidates[np.minimum(distance_to_used, distance_to_reserved).argmax()])
        else:
            target = _convert_to_oklab([conventional_color])
            if (
                name.lower() in FARM_COLORS
                and _compute_min_distances(target, used_oklab)[0] > _MIN_DISTANCE / 2
            ):
                color = conventional_color
            else:
                is_available = distance_to_used >= min(_MIN_DISTANCE, distance_to_used.max())
                distances = _compute_min_distances(candidates_oklab * _OKLAB_WEIGHTS, target * _OKLAB_WEIGHTS)
                color = to_color(candidates[np.where(is_available, distances, np.inf).argmin()])
        colors.append(color)
        used_oklab = np.concatenate([used_oklab, _convert_to_oklab([color])])
        distance_to_used = np.minimum(
            distance_to_used, _compute_min_distances(candidates_oklab, used_oklab[-1:])
        )
    return colors


def format_hex_color(color: Iterable[int]) -> str:
    """Format an RGB colour as `#rrggbb`."""
    return "#" + bytes(map(int, color)).hex()


def to_color(channels: Iterable[Any]) -> Color:
    """Convert three numbers to an RGB tuple.

    Raises:
        ValueError: Unless there are three channels, each from 0 to 255.
    """
    red, green, blue = bytes(map(int, channels))
    return red, green, blue


def parse_color(text: str) -> Color:
    """Parse `#rrggbb`, three decimal numbers or a CSS colour name into an RGB tuple.

    Raises:
        ValueError: If `text` has none of these formats.
    """
    if re.fullmatch(r"[0-9a-fA-F]{6}", text):
        text = "#" + text
    elif triple := re.fullmatch(r"[(\[]?(\d+)[ ,;]+(\d+)[ ,;]+(\d+)[)\]]?", text):
        text = format_hex_color(map(int, triple.groups()))
    return to_color(ImageColor.getrgb(text)[:3])


def _get_conventional_color(name: str) -> Color | None:
    """Look up the full name, or else its last known word, so that "grass weed" gets the colour of weeds."""
    keywords = [name.lower(), *reversed(re.findall("[a-z]+", name.lower()))]
    matches = (
        _COLOR_BY_KEYWORD.get(word) or _COLOR_BY_KEYWORD.get(word.removesuffix("s")) for word in keywords
    )
    return next((parse_color(color) for color in matches if color), None)


@cache
def _get_candidate_colors() -> tuple[np.ndarray, np.ndarray]:
    """Return the candidates in RGB and Oklab. Near-black resembles void, and grey is read as an id in a mask."""
    grid = np.stack(np.meshgrid(*[np.linspace(15, 245, 11)] * 3), -1).reshape(-1, 3).astype(int)
    grid = grid[(np.ptp(grid, axis=1) > 40) & (_convert_to_oklab(grid)[:, 0] > 0.42)]
    colors = np.concatenate([[parse_color(color) for color in _KEYWORDS_BY_COLOR], grid])
    return colors, _convert_to_oklab(colors)


def _compute_min_distances(points: np.ndarray, references: np.ndarray) -> np.ndarray:
    """Compute the distance from each of `points` to the nearest of `references`."""
    return np.linalg.norm(points[:, None] - references, axis=-1).min(axis=1)


def _convert_to_oklab(colors: Any) -> np.ndarray:
    """Convert sRGB to Björn Ottosson's Oklab, in which distance approximates perceived difference."""
    linear_rgb = (np.asarray(colors) / 255) ** 2.2
    rgb_to_lms = np.array([[0.4122, 0.5363, 0.0514], [0.2119, 0.6807, 0.1074], [0.0883, 0.2817, 0.63]])
    lms_to_oklab = np.array([[0.2105, 0.7936, -0.0041], [1.978, -2.4286, 0.4506], [0.0259, 0.7828, -0.8087]])
    return np.cbrt(linear_rgb @ rgb_to_lms.T) @ lms_to_oklab.T
