"""Tiny detection data sets, written in each layout from one ground truth."""

import json
import zlib

import numpy as np
from PIL import Image

CLASS_NAMES = ["car", "bus", "行人"]
IMAGE_SIZE = 80, 40

# By image: each box's class, left, top, right and bottom.
GROUND_TRUTH = {
    "train/a": [("car", 8, 4, 40, 20), ("行人", 50, 10, 60, 38)],
    "train/b": [("bus", 0, 0, 80, 40)],
    "train/empty": [],
    "valid/c": [("car", 20, 10, 30, 30)],
}


def write_file(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return path


def draw_scene(seed, size=IMAGE_SIZE):
    """Return a smooth random image, which is no near-duplicate of another seed's."""
    rng = np.random.default_rng(zlib.crc32(str(seed).encode()))
    return Image.fromarray(rng.integers(0, 256, (5, 8, 3), np.uint8)).resize(size)


def save_image(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or draw_scene(path.parts[-3:])).save(path, **options)


def make_yolo_text(boxes, size=IMAGE_SIZE):
    w, h = size
    return "".join(
        f"{CLASS_NAMES.index(name)} {(x0 + x1) / 2 / w} {(y0 + y1) / 2 / h} "
        f"{(x1 - x0) / w} {(y1 - y0) / h}\n"
        for name, x0, y0, x1, y1 in boxes
    )


def make_voc_text(boxes, size=IMAGE_SIZE, extra=""):
    objects = "".join(
        f"<object><name>{name}</name><bndbox><xmin>{x0}</xmin><ymin>{y0}</ymin>"
        f"<xmax>{x1}</xmax><ymax>{y1}</ymax></bndbox></object>\n"
        for name, x0, y0, x1, y1 in boxes
    )
    stated = f"<size><width>{size[0]}</width><height>{size[1]}</height></size>"
    return f"<annotation>{extra}{stated}\n{objects}</annotation>"


def make_coco_record(images, size=IMAGE_SIZE):
    """Return the COCO record of `images`, boxes by file name, with non-consecutive ids."""
    records = [(70 + 3 * i, name, boxes) for i, (name, boxes) in enumerate(images.items())]
    return {
        "categories": [{"id": 5 + 7 * i, "name": name} for i, name in enumerate(CLASS_NAMES)],
        "images": [
            {"id": number, "file_name": name, "width": size[0], "height": size[1]}
            for number, name, _ in records
        ],
        "annotations": [
            {
                "image_id": number,
                "category_id": 5 + 7 * CLASS_NAMES.index(name),
                "bbox": [x, y, r - x, b - y],
            }
            for number, _, boxes in records
            for name, x, y, r, b in boxes
        ],
    }


def make_labelme_text(boxes, size=IMAGE_SIZE, **fields):
    """Return a labelme file. Each rectangle is dragged from its bottom-left corner."""
    shapes = [
        {"label": name, "shape_type": "rectangle", "points": [[x0, y1], [x1, y0]]}
        for name, x0, y0, x1, y1 in boxes
    ]
    return json.dumps({"shapes": shapes, "imageWidth": size[0], "imageHeight": size[1]} | fields)


def make_kitti_text(boxes):
    return "".join(
        f"{name} 0.00 0 -1.57 {x0} {y0} {x1} {y1} 1.50 1.70 4.00 -3.00 1.60 25.00 0.40\n"
        for name, x0, y0, x1, y1 in boxes
    )


def make_cvat_image(name, boxes, size=IMAGE_SIZE, attributes=""):
    shapes = "".join(
        f'<box label="{label}" xtl="{x0}" ytl="{y0}" xbr="{x1}" ybr="{y1}"/>\n'
        for label, x0, y0, x1, y1 in boxes
    )
    sides = f'width="{size[0]}" height="{size[1]}"'
    return f'<image name="{name}" {sides} {attributes}>\n{shapes}</image>\n'


def make_gtsdb_text(name, boxes):
    return "".join(f"{name};{x0};{y0};{x1 - 1};{y1 - 1};{key}\n" for key, x0, y0, x1, y1 in boxes)


def add_frame(root, name, boxes, image=None, suffix=".png"):
    """Write an image, its YOLO labels beside it, and the class names."""
    image = image or draw_scene(name)
    save_image(root / f"{name}{suffix}", image)
    write_file(root / f"{name}.txt", make_yolo_text(boxes, image.size))
    write_file(root / "classes.txt", "\n".join(CLASS_NAMES))


def write_ground_truth(root, image_path, label_path=None, text=make_yolo_text):
    """Write `GROUND_TRUTH` at paths formatted with split and name. Return the boxes by both."""
    splits = {}
    for key, boxes in GROUND_TRUTH.items():
        split, name = key.split("/")
        save_image(root / image_path.format(split, name), draw_scene(key))
        if label_path:
            write_file(root / label_path.format(split, name), text(boxes))
        splits.setdefault(split, {})[name] = boxes
    return splits


def write_roboflow_yolo(root):
    write_ground_truth(root, "{0}/images/{1}.png", "{0}/labels/{1}.txt")
    paths = "train: ../train/images\nval: ../valid/images\ntest: ../test/images"
    return write_file(root / "data.yaml", f"{paths}\nnc: 3\nnames: {CLASS_NAMES}").parent


def write_ultralytics(root):
    write_ground_truth(root, "set/images/{0}/{1}.png", "set/labels/{0}/{1}.txt")
    paths = "path: C:\\Users\\ann\\set\ntrain: images/train\nval: images\\valid"
    return write_file(root / "roads.yaml", f"{paths}\nnames: {dict(enumerate(CLASS_NAMES))}")


def write_unzipped_yolo(root):
    write_roboflow_yolo(root / "export")
    write_file(root / "__MACOSX/export/._a.png", "junk")
    write_file(root / "export/train/images/Thumbs.db", "junk")
    return root


def write_labelimg(root):
    write_ground_truth(root, "{0}/{1}.png", "{0}/{1}.txt")
    write_file(root / "train/classes.txt", "\ufeff" + "\r\n".join(CLASS_NAMES))
    write_file(root / "valid/classes.txt", CLASS_NAMES[0])
    return root


def write_darknet_lists(root):
    for split, images in write_ground_truth(root, "data/obj/{1}.png", "data/obj/{1}.txt").items():
        lines = (f"/home/ann/darknet/data/obj/{name}.png" for name in images)
        write_file(root / f"data/{split}.txt", "\r\n".join(lines))
    return write_file(root / "data/obj.names", "\n".join(CLASS_NAMES)).parent


def write_darknet_data(root):
    write_darknet_lists(root)
    settings = "classes= 3\ntrain  = data/train.txt\nvalid = data/valid.txt\nnames = data/obj.names"
    return write_file(root / "cfg/obj.data", f"{settings}\nbackup = backup/")


def write_voc_devkit(root):
    year_directory = root / "VOCdevkit/VOC2007"
    write_ground_truth(year_directory, "JPEGImages/{1}.png", "Annotations/{1}.xml", make_voc_text)
    write_file(year_directory / "ImageSets/Main/trainval.txt", "a\nb\nc\nempty\n")
    write_file(year_directory / "ImageSets/Main/val.txt", "c\n")
    write_file(year_directory / "ImageSets/Main/car_val.txt", "c  1\n")
    write_file(year_directory / "ImageSets/Segmentation/val.txt", "a\n")
    return root


def write_flat_voc(root):
    write_ground_truth(root, "{0}/{1}.png", "{0}/{1}.XML", make_voc_text)
    return root


def write_official_coco(root):
    for split, images in write_ground_truth(root, "{0}2017/{1}.png").items():
        content = make_coco_record({f"{name}.png": boxes for name, boxes in images.items()})
        write_file(root / f"annotations/instances_{split}2017.json", json.dumps(content))
        write_file(root / f"annotations/captions_{split}2017.json", json.dumps(content["images"]))
    return root


def write_roboflow_coco(root):
    for split, images in write_ground_truth(root, "{0}/{1}.png").items():
        content = make_coco_record({f"{name}.png": boxes for name, boxes in images.items()})
        for category in content["categories"]:
            category["supercategory"] = "traffic"
        content["categories"].append({"id": 0, "name": "traffic", "supercategory": "none"})
        write_file(root / split / "_annotations.coco.json", json.dumps(content))
    return root


def write_single_coco_file(root):
    write_ground_truth(root, "images/{0}/{1}.png")
    images = {
        f"D:\\set\\{key.replace('/', '\\')}.png": boxes for key, boxes in GROUND_TRUTH.items()
    }
    return write_file(root / "annotations/all.json", json.dumps(make_coco_record(images)))


def write_flat_labelme(root):
    write_ground_truth(root, "{0}/{1}.PNG", "{0}/{1}.Json", make_labelme_text)
    return root


def write_cvat_project(root):
    images = [
        make_cvat_image(f"{name}.PNG", boxes, attributes=f'subset="{split}"')
        for split, named in write_ground_truth(root, "images/{0}/{1}.png").items()
        for name, boxes in named.items()
    ]
    return write_file(
        root / "annotations.xml", f"<annotations>{''.join(images)}</annotations>"
    ).parent


def write_kitti_archives(root):
    """With the right camera's images, the calibration, and test images that have no labels."""
    for directory in ("training/image_2", "training/image_3", "testing/image_2"):
        splits = write_ground_truth(root / "data_object_image_2" / directory, "{1}.png")
    for split, images in splits.items():
        write_file(root / f"ImageSets/{split}.txt", "\n".join(images))
        for name, boxes in images.items():
            write_file(
                root / f"data_object_label_2/training/label_2/{name}.txt", make_kitti_text(boxes)
            )
            write_file(root / f"data_object_image_2/training/calib/{name}.txt", "P0: 7.0 0.0")
    return root


def write_gtsdb_splits(root):
    """The rows name PPM files, which have since been converted."""
    for split, images in write_ground_truth(root, "{0}IJCNN2013/{1}.png").items():
        rows = (make_gtsdb_text(f"{name}.ppm", boxes) for name, boxes in images.items())
        write_file(root / f"{split}IJCNN2013/gt.txt", "".join(rows))
    return root


DATASET_WRITERS = [
    *(
        write_roboflow_yolo,
        write_ultralytics,
        write_unzipped_yolo,
        write_labelimg,
        write_darknet_lists,
        write_darknet_data,
    ),
    *(
        write_voc_devkit,
        write_flat_voc,
        write_official_coco,
        write_roboflow_coco,
        write_single_coco_file,
    ),
    *(write_flat_labelme, write_cvat_project, write_kitti_archives, write_gtsdb_splits),
]


def get_boxes(data, frame):
    rows = zip(frame.boxes.labels, frame.boxes.xyxy.round(3).tolist(), strict=True)
    return [(data.classes[label].key, *corners) for label, corners in rows]
