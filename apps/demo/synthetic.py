"""Synthetic data for the demo, the tests and the benchmarks, drawn with Pillow from a seed.

There are four kinds: signs, roads in four weathers, streets with boxes, and a clip of traffic.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple
from zlib import crc32

import numpy as np
import yaml
from numpy.random import Generator
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageFilter, ImageFont
from PIL.ImageDraw import Draw, ImageDraw

from scratchnet.data.boxes import Boxes
from scratchnet.data.frames.formats.yolo import format_yolo_labels
from scratchnet.errors import InputError

type Color = tuple[int, ...]

# Signs

_SIGN_SIDE = 128  # signs are drawn this large, and downscaling antialiases their edges
_CENTER = _SIGN_SIDE // 2
_RED, _BLUE, _YELLOW = (200, 28, 36), (20, 80, 175), (250, 195, 20)
_WHITE, _BLACK = (245, 245, 240), (25, 25, 28)


def _draw_centered_text(draw: ImageDraw, text: str, font_size: int, color: Color) -> None:
    font = ImageFont.load_default(font_size)
    draw.text((_CENTER, _CENTER), text, color, font, anchor="mm", stroke_width=1)


def _draw_disc(draw: ImageDraw, outline: Color, fill: Color, outline_width: int) -> None:
    draw.circle((_CENTER, _CENTER), 62, fill, outline, outline_width)


def _draw_speed_limit_sign(speed: str, draw: ImageDraw) -> None:
    _draw_disc(draw, _RED, _WHITE, 14)
    _draw_centered_text(draw, speed, 62, _BLACK)


def _draw_stop_sign(draw: ImageDraw) -> None:
    draw.regular_polygon((_CENTER, _CENTER, 66), 8, fill=_RED, outline=_WHITE, width=4)
    _draw_centered_text(draw, "STOP", 40, _WHITE)


def _draw_no_entry_sign(draw: ImageDraw) -> None:
    _draw_disc(draw, _WHITE, _RED, 3)
    draw.rectangle((18, 53, 110, 75), _WHITE)


def _draw_danger_sign(draw: ImageDraw) -> None:
    draw.regular_polygon((_CENTER, 82, 72), 3, 0, _WHITE, _RED, 13)
    draw.polygon([(58, 54), (70, 54), (67, 85), (61, 85)], _BLACK)
    draw.circle((_CENTER, 95), 5, _BLACK)


def _draw_priority_road_sign(draw: ImageDraw) -> None:
    draw.regular_polygon((_CENTER, _CENTER, 63), 4, 45, _YELLOW, _WHITE, 14)


def _draw_arrow_sign(degrees: float, draw: ImageDraw) -> None:
    """Draw a white arrow on blue, rotated clockwise by `degrees` from pointing right."""
    _draw_disc(draw, _WHITE, _BLUE, 3)
    outline = np.array([-44 - 9j, 10 - 9j, 10 - 28j, 48, 10 + 28j, 10 + 9j, -44 + 9j])
    rotated = outline * np.exp(1j * math.radians(degrees)) + _CENTER * (1 + 1j)
    draw.polygon([(point.real, point.imag) for point in rotated], _WHITE)


SIGNS: dict[str, Callable[[ImageDraw], None]] = {
    "stop": _draw_stop_sign,
    "yield": lambda draw: draw.regular_polygon((_CENTER, 46, 72), 3, 180, _WHITE, _RED, 13),
    "speed-30": partial(_draw_speed_limit_sign, "30"),
    "turn-left": partial(_draw_arrow_sign, 180),
    "turn-right": partial(_draw_arrow_sign, 0),
    "speed-70": partial(_draw_speed_limit_sign, "70"),
    "no-entry": _draw_no_entry_sign,
    "danger": _draw_danger_sign,
    "priority-road": _draw_priority_road_sign,
    "ahead-only": partial(_draw_arrow_sign, -90),
    "speed-50": partial(_draw_speed_limit_sign, "50"),
    "keep-right": partial(_draw_arrow_sign, 45),
}


def write_sign_dataset(
    directory: Path,
    *,
    class_count: int = 8,
    track_count: int = 12,
    frame_count: int = 6,
    seed: int = 0,
) -> None:
    """Write `directory`/train and `directory`/test, each with a subdirectory per class.

    Each class has `track_count` training tracks, and a third as many (at least one) test tracks.
    A track is `frame_count` images of one sign from an approaching car, named as in GTSRB.
    """
    if not 1 <= class_count <= len(SIGNS):
        raise InputError(f"can't draw {class_count} classes of sign; ask for 1 to {len(SIGNS)}")
    for label, name in enumerate(list(SIGNS)[:class_count]):
        SIGNS[name](Draw(sign := Image.new("RGBA", (_SIGN_SIDE, _SIGN_SIDE))))
        for track in range(track_count + max(1, track_count // 3)):
            class_directory = directory / ("train" if track < track_count else "test") / name
            class_directory.mkdir(parents=True, exist_ok=True)
            rng = np.random.default_rng([seed, label, track])
            scene = _draw_roadside(sign, rng)
            for index, image in enumerate(_render_track(scene, frame_count, rng)):
                image.save(class_directory / f"{track:05d}_{index:05d}.png", compress_level=1)


def _draw_roadside(sign: Image.Image, rng: Generator) -> Image.Image:
    """Return `sign` on a post, slightly rotated, in front of blurred sky, foliage and walls."""
    side = _SIGN_SIDE * 3 // 2
    palette = np.array([(150, 190, 230), (205, 212, 220), (62, 104, 52), (128, 112, 96)])
    above, below = palette[rng.integers(3)], palette[rng.integers(2, 4)]
    height = np.linspace(-1, 2, 12)[:, None, None] + rng.normal(0, 0.4, (12, 12, 1))
    patches = (above + (below - above) * height.clip(0, 1)) * rng.uniform(0.8, 1.1, (12, 12, 1))
    scene = _to_image(patches).resize((side, side), Image.Resampling.BICUBIC)
    center = side // 2
    Draw(scene).rectangle((center - 5, center, center + 5, side), (120, 124, 128))
    sign = sign.resize((round(_SIGN_SIDE * rng.uniform(0.85, 1)), _SIGN_SIDE))
    sign = sign.rotate(rng.normal(0, 4), Image.Resampling.BILINEAR, expand=True)
    scene.paste(sign, (center - sign.width // 2, center - sign.height // 2), sign)
    return scene


def _render_track(scene: Image.Image, frame_count: int, rng: Generator) -> Iterator[Image.Image]:
    """Yield jittered crops of `scene` at increasing sizes, all with the same lighting."""
    gain = rng.uniform(0.45, 1.15) * rng.uniform(0.92, 1.08, 3)
    haze = rng.uniform(0, 30)
    sizes = np.geomspace(rng.uniform(26, 34), rng.uniform(48, 72), frame_count)
    for size in sizes.astype(int).tolist():
        left, top, right, bottom = rng.uniform(10, 28, 4)
        box = (left, top, scene.width - right, scene.height - bottom)
        crop = scene.resize((size, size), Image.Resampling.BILINEAR, box)
        crop = crop.filter(ImageFilter.GaussianBlur(rng.uniform(0, 0.6)))
        yield _to_image(np.asarray(crop) * gain + haze + rng.normal(0, 2.5, (size, size, 3)))


def _to_image(pixels: NDArray[np.float64]) -> Image.Image:
    """Return `pixels` [H, W, 3], clipped to 0..255, as an RGB image."""
    return Image.fromarray(pixels.clip(0, 255).astype(np.uint8))


# Roads in four weathers

ROAD_SIZE = 160, 120


def _jitter_channels(color: Color, rng: Generator) -> Color:
    """Return `color` with an independent random offset in each channel."""
    return tuple(np.clip(np.add(color, rng.integers(-18, 19, 3)), 0, 255).tolist())


def _draw_road(sky_color: Color, ground_color: Color, rng: Generator) -> Image.Image:
    """Return a road that runs between trees to a horizon of random height, with a few cars."""
    width, height = ROAD_SIZE
    draw = Draw(image := Image.new("RGB", ROAD_SIZE, _jitter_channels(sky_color, rng)))
    far_x, horizon = rng.uniform(0.25, 0.75) * width, rng.uniform(0.05, 0.5) * height
    draw.rectangle((0, horizon, width, height), _jitter_channels(ground_color, rng))
    for x, radius in rng.uniform((0, 4), (width, 14), (6, 2)):
        draw.regular_polygon((x, horizon, radius), 3, fill=_jitter_channels((40, 75, 45), rng))
    left, right = rng.uniform((-0.3, 0.8), (0.2, 1.3)) * width
    asphalt_color = _jitter_channels((85, 85, 90), rng)
    draw.polygon([(far_x, horizon), (left, height), (right, height)], asphalt_color)
    draw.line([(far_x, horizon), ((left + right) / 2, height)], (235, 235, 225))
    for scale in np.sort(rng.uniform(0.2, 0.9, rng.integers(4))):
        x = far_x + scale * (rng.uniform(left, right) - far_x)
        y = horizon + scale * (height - horizon)
        color = tuple(rng.integers(20, 236, 3).tolist())
        draw.rounded_rectangle((x - 13 * scale, y - 18 * scale, x + 13 * scale, y), 2, color)
    return image


def _draw_foggy_road(rng: Generator) -> Image.Image:
    image = _draw_road((190, 195, 200), (90, 125, 75), rng)
    haze = Image.new("RGB", image.size, (int(rng.integers(165, 215)),) * 3)
    return Image.blend(image, haze, rng.uniform(0.55, 0.85))


def _draw_rainy_road(rng: Generator) -> Image.Image:
    draw = Draw(image := _draw_road((125, 130, 140), (65, 100, 60), rng))
    slant = rng.uniform(-4, 4)
    for x, y in rng.uniform(0, ROAD_SIZE, (rng.integers(60, 200), 2)):
        draw.line([(x, y), (x + slant, y + 10)], (185, 190, 200))
    return image


def _draw_snowy_road(rng: Generator) -> Image.Image:
    draw = Draw(image := _draw_road((170, 178, 190), (232, 234, 238), rng))
    for x, y, radius in rng.uniform(0.5, (*ROAD_SIZE, 1.8), (rng.integers(60, 200), 3)):
        draw.circle((x, y), radius, "white")
    return image


WEATHERS: dict[str, Callable[[Generator], Image.Image]] = {
    "fog": _draw_foggy_road,
    "rain": _draw_rainy_road,
    "snow": _draw_snowy_road,
    "sun": partial(_draw_road, (115, 175, 240), (105, 160, 70)),
}


def write_weather_dataset(directory: Path, counts: Mapping[str, int], seed: int = 0) -> None:
    """Write `counts[name]` images into `directory`/name, for names that are in `WEATHERS`."""
    for name, count in counts.items():
        (directory / name).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            rng = np.random.default_rng([seed, [*WEATHERS].index(name), index])
            image = ImageEnhance.Brightness(WEATHERS[name](rng)).enhance(rng.uniform(0.7, 1.1))
            image.save(directory / name / f"{index}.png", compress_level=1)


# Streets with buses, cars and pedestrians

_PIXELS_PER_OBJECT = 4_000
_PLACEMENT_ATTEMPTS = 20
_BOX_MARGIN = np.array([-2, -2, 2, 2])  # kept clear of other objects
_SPRITE_SIDE = 100  # an object fills a square of this side, and is then resized
_GLASS, _TIRE = (175, 215, 235), (22, 22, 26)
_SKIN_TONES = (245, 210, 175), (200, 145, 100), (115, 70, 45)


def _jitter_shade(color: Color, rng: Generator) -> Color:
    """Return `color` with a random change of brightness, and a smaller one of tint."""
    brightness, tint = rng.integers(-25, 26), rng.integers(-8, 9, 3)
    return tuple(np.clip(tint + brightness + color, 0, 255).tolist())


def _sample_saturated_color(rng: Generator) -> Color:
    return tuple(rng.permutation(rng.integers((190, 15, 15), (256, 230, 70))).tolist())


def _draw_bus(draw: ImageDraw, rng: Generator) -> None:
    draw.rounded_rectangle((0, 0, 99, 86), 7, _sample_saturated_color(rng))
    for left in range(5, 90, 19):
        draw.rectangle((left, 15, left + 14, 46), _GLASS)
    for left in (13, 72):
        draw.ellipse((left, 66, left + 15, 99), _TIRE)


def _draw_car(draw: ImageDraw, rng: Generator) -> None:
    color = _sample_saturated_color(rng)
    draw.polygon([(12, 42), (25, 0), (62, 0), (80, 42)], color)
    draw.polygon([(22, 38), (30, 9), (58, 9), (70, 38)], _GLASS)
    draw.rounded_rectangle((0, 38, 99, 82), 12, color)
    for left in (12, 66):
        draw.ellipse((left, 60, left + 22, 99), _TIRE)


def _draw_pedestrian(draw: ImageDraw, rng: Generator) -> None:
    for hip, foot in (36, 22), (64, 78):
        draw.line([(hip, 55), (foot, 100)], (25, 30, 60), 26)
    draw.rounded_rectangle((0, 22, 99, 62), 14, _sample_saturated_color(rng))
    draw.ellipse((24, 0, 76, 23), _SKIN_TONES[rng.integers(len(_SKIN_TONES))])


# Each class's drawing function, minimum and maximum width, and ratio of height to width.
_SPRITES: dict[str, tuple[Callable[[ImageDraw, Generator], None], int, int, float]] = {
    "bus": (_draw_bus, 38, 60, 0.42),
    "car": (_draw_car, 18, 36, 0.55),
    "pedestrian": (_draw_pedestrian, 8, 13, 2.3),
}
STREET_CLASSES = tuple(_SPRITES)


def draw_empty_street(size: tuple[int, int], rng: Generator) -> tuple[Image.Image, int]:
    """Return a skyline above a multi-lane road of (width, height), and the y of the ground."""
    width, height = size
    draw = Draw(image := Image.new("RGB", size, _jitter_shade((165, 200, 230), rng)))
    ground, curb = int(rng.uniform(0.1, 0.25) * height), int(rng.integers(5, 14))
    left = 0
    while left < width:
        right, roof = left + int(rng.integers(12, 36)), rng.uniform(0, 0.7) * ground
        draw.rectangle((left, roof, right, ground), _jitter_shade((160, 145, 135), rng))
        left = right + int(rng.integers(8))
    draw.rectangle((0, ground, width, height), _jitter_shade((110, 112, 118), rng))
    curb_color = _jitter_shade((110, 150, 95) if rng.random() < 0.5 else (180, 175, 165), rng)
    draw.rectangle((0, ground, width, ground + curb), curb_color)
    draw.rectangle((0, height - curb, width, height), curb_color)
    lane, dash = rng.integers((24, 6), (40, 14)).tolist()
    for y in range(ground + curb + lane, height - curb - lane // 2, lane):
        for x in range(-int(rng.integers(2 * dash)), width, 2 * dash):
            draw.line([(x, y), (x + dash, y)], (215, 215, 205))
    return image, ground


def draw_sprite(label: int, rng: Generator) -> Image.Image:
    """Return an RGBA object of class `STREET_CLASSES[label]`, of random size and direction."""
    draw_object, min_width, max_width, aspect_ratio = _SPRITES[STREET_CLASSES[label]]
    draw_object(Draw(sprite := Image.new("RGBA", (_SPRITE_SIDE, _SPRITE_SIDE))), rng)
    if rng.random() < 0.5:
        sprite = sprite.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    width = int(rng.integers(min_width, max_width + 1))
    height = round(width * aspect_ratio * rng.uniform(0.9, 1.1))
    return sprite.resize((width, height), Image.Resampling.BOX)


def draw_frame(rng: Generator, size: tuple[int, int] = (128, 128)) -> tuple[Image.Image, Boxes]:
    """Return a street of (width, height) and its boxes. A larger frame holds more objects."""
    image, ground = draw_empty_street(size, rng)
    object_count = max(1, round(size[0] * size[1] / _PIXELS_PER_OBJECT * rng.uniform(0.5, 1.5)))
    boxes = Boxes.of([], [])
    for label in rng.integers(len(STREET_CLASSES), size=object_count).tolist():
        sprite = draw_sprite(label, rng)
        max_corner = np.subtract(size, sprite.size)
        for _ in range(_PLACEMENT_ATTEMPTS if all(max_corner >= (0, ground)) else 0):
            left, top = rng.integers((0, ground), max_corner, endpoint=True).tolist()
            xyxy = np.array([left, top, left + sprite.width, top + sprite.height])
            if not boxes.compute_intersections(Boxes.of(xyxy + _BOX_MARGIN, label)).any():
                image.paste(sprite, (left, top), sprite)
                boxes = Boxes.concatenate([boxes, Boxes.of(xyxy, label)])
                break
    return image, boxes


def write_street_dataset(
    directory: Path, counts: Mapping[str, int], size: tuple[int, int] = (128, 128), seed: int = 0
) -> None:
    """Write `counts[split]` frames of `size` for each split, such as "val", in YOLO format."""
    for split, count in counts.items():
        images, labels = directory / "images" / split, directory / "labels" / split
        for subdirectory in images, labels:
            subdirectory.mkdir(parents=True, exist_ok=True)
        for index in range(count):
            rng = np.random.default_rng([seed, crc32(split.encode()), index])
            image, boxes = draw_frame(rng, size)
            image.save(images / f"{index}.png", compress_level=1)
            (labels / f"{index}.txt").write_text(format_yolo_labels(boxes, size))
    config = {split: f"images/{split}" for split in counts} | {"names": [*STREET_CLASSES]}
    (directory / "data.yaml").write_text(yaml.safe_dump(config, sort_keys=False))


# A clip of traffic with known line crossings

CLIP_SIZE = 256, 128
CLIP_FPS, CLIP_SECONDS = 10, 20
COUNTING_LINE = 128, 0, 128, 128
_LANE_DIRECTIONS = {48: "right", 72: "right", 98: "left"}  # by the lane's y


class Trip(NamedTuple):
    """One vehicle's pass through the clip."""

    label: str
    y: int
    direction: str
    time: float  # in seconds, when its center is on `COUNTING_LINE`
    speed: float  # pixels per second


def sample_trips(seed: int) -> list[Trip]:
    """Return the clip's ground truth: random trips in each lane, sorted by time."""
    rng, trips = np.random.default_rng(seed), []
    for y, direction in _LANE_DIRECTIONS.items():
        speed, time = rng.uniform(50, 90), rng.uniform(2, 4)
        while time < CLIP_SECONDS - 2:
            trips.append(Trip(str(rng.choice(["bus", "car", "car"])), y, direction, time, speed))
            time += rng.uniform(90, 250) / speed
    return sorted(trips, key=lambda trip: trip.time)


def write_clip_frames(directory: Path, trips: list[Trip], seed: int) -> None:
    """Render `trips` as numbered PNG frames in `directory`, which must not exist."""
    street, _ = draw_empty_street(CLIP_SIZE, rng := np.random.default_rng(seed))
    sprites = [draw_sprite(STREET_CLASSES.index(trip.label), rng) for trip in trips]
    directory.mkdir(parents=True)
    for index in range(CLIP_FPS * CLIP_SECONDS):
        frame = street.copy()
        for trip, sprite in zip(trips, sprites, strict=True):
            sign = 1 if trip.direction == "right" else -1
            x = COUNTING_LINE[0] + (index / CLIP_FPS - trip.time) * trip.speed * sign
            frame.paste(sprite, (round(x - sprite.width / 2), trip.y - sprite.height // 2), sprite)
        frame.save(directory / f"{index}.png", compress_level=1)
