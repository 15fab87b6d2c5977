"""The class keys and split names that a data set gives its images, in their canonical spellings.

A model and a data set match their classes by key, and never by index.
"""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from scratchnet.data import is_legacy
from scratchnet.data.filesystem import get_natural_sort_key
from scratchnet.errors import InputError

Split = Literal["train", "validation", "test"]

_WHITESPACE = re.compile(r"[\s\x00-\x1f\u200b\ufeff]+")
_INTEGER = re.compile(r"0*([0-9]+)(?:\.0+)?")
_SCIENTIFIC = re.compile(r"[0-9](\.[0-9]+)?[eE]\+[0-9]{2}")  # as spreadsheets and NumPy write it

_CHINESE_STEMS: dict[Split, tuple[str, ...]] = {
    "train": ("训练", "訓練"),
    "validation": ("验证", "驗證", "校验"),
    "test": ("测试", "測試"),
}
# Set, data, data set, samples and images, in simplified and traditional characters.
_CHINESE_SUFFIXES = (
    *("", "集", "数据", "数据集", "样本", "样本集", "图片", "图像"),
    *("數據", "數據集", "資料", "資料集", "樣本", "圖片"),
)
_PLAIN_NAMES: dict[str, Split] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_SPLIT_NAMES: dict[str, Split] = {
    **_PLAIN_NAMES,
    **{f"{name}set": split for name, split in _PLAIN_NAMES.items()},
    **{
        stem + suffix: split
        for split, stems in _CHINESE_STEMS.items()
        for stem in stems
        for suffix in _CHINESE_SUFFIXES
    },
}
_STOP_WORDS = {"", "set", "data", "images", "labels", "annotations", "gt", "final"}


@dataclass(frozen=True)
class ImageClass:
    """A class: `key` identifies it, and `name` is its display name."""

    key: str
    name: str

    def __post_init__(self) -> None:
        object.__setattr__(self, "key", normalize_class_key(self.key))


def normalize_class_key(label: str) -> str:
    """Return the canonical spelling of a label: `00014`, `14.0` and `1.4E+01` all give `14`."""
    text = _WHITESPACE.sub(" ", unicodedata.normalize("NFKC", label)).strip()
    if _SCIENTIFIC.fullmatch(text) and float(text).is_integer():
        return str(int(float(text)))
    number = _INTEGER.fullmatch(text)
    return number[1] if number else text


def sort_classes(classes: Iterable[ImageClass]) -> tuple[ImageClass, ...]:
    """Return `classes` in the natural order of their keys, in which `2` comes before `10`."""
    return tuple(sorted(classes, key=lambda image_class: get_natural_sort_key(image_class.key)))


def index_classes(classes: Iterable[ImageClass]) -> dict[str, int]:
    """Return the index of each of `classes`, by its key."""
    return {image_class.key: index for index, image_class in enumerate(classes)}


def match_classes(
    data_classes: Sequence[ImageClass], model_classes: Sequence[ImageClass]
) -> list[int]:
    """Return, for each of `data_classes`, the index in `model_classes` of the same key.

    Raises:
        InputError: If the model lacks any of the keys.
    """
    indices = index_classes(model_classes)
    if unknown := [c.key for c in data_classes if c.key not in indices]:
        raise InputError(
            f"the data has classes that the model lacks ({abridge_names(unknown)}); rename them "
            f"to the model's ({abridge_names([*indices])}), remove them, or train a model on "
            "this data"
        )
    return [indices[image_class.key] for image_class in data_classes]


def abridge_names(names: Sequence[str], max_count: int = 8) -> str:
    """Join the first `max_count` of `names` for a message, and count the rest."""
    shown = ", ".join(names[:max_count])
    return shown if len(names) <= max_count else f"{shown} and {len(names) - max_count:,} more"


def get_split_names() -> dict[str, Split]:
    """Return the split for each case-folded word that names one."""
    return _PLAIN_NAMES if is_legacy() else _SPLIT_NAMES


def parse_split_name(name: str) -> Split | None:
    """Return the split that a name such as `Train`, `val_set` or `测试集` stands for, if any."""
    return get_split_names().get("_".join(tokenize_name(name)))


def tokenize_name(name: str) -> list[str]:
    """Return the case-folded words of `name`, without stop words such as `set` and `images`."""
    return [word for word in re.split(r"[-_ ]", name.casefold()) if word not in _STOP_WORDS]
