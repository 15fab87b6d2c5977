import pytest

from scratchnet.data.dataset import read_catalog
from scratchnet.errors import InputError
from tests.data.samples import list_entries, write_images


def read_faults(path):
    with pytest.raises(InputError) as raised:
        read_catalog(path)
    return raised.value.faults


def join_notes(catalog):
    return "\n".join(catalog.notes)


@pytest.mark.parametrize("wrapper", ["", "archive/signs/"])
def test_each_directory_is_a_class(tmp_path, wrapper):
    paths = ["010/a.png", "2/cam/b.png", "__MACOSX/2/b.png"]
    write_images(tmp_path, *(wrapper + path for path in paths))
    catalog = read_catalog(tmp_path)
    assert list_entries(catalog) == [("2/cam/b.png", "2", "train"), ("010/a.png", "10", "train")]
    assert [c.key for c in catalog.classes] == ["2", "10"]
    assert catalog.root == tmp_path / wrapper


@pytest.mark.parametrize(
    "names",
    [
        ("train", "val", "test"),
        ("Training", "VALID", "Testing"),
        ("train_set", "validation", "test data"),
    ],
)
def test_directories_named_for_splits_are_splits(tmp_path, names):
    write_images(tmp_path, *(f"{name}/stop/a.png" for name in names))
    splits = {path.split("/")[0]: split for path, _, split in list_entries(read_catalog(tmp_path))}
    assert splits == dict(zip(names, ["train", "validation", "test"], strict=True))


def test_train_is_a_class_beside_other_vehicles(tmp_path):
    write_images(tmp_path, "bus/a.png", "train/a.png")
    assert [c.key for c in read_catalog(tmp_path).classes] == ["bus", "train"]


def test_every_skipped_file_and_directory_gets_a_note(tmp_path):
    write_images(tmp_path, "train/a/1.png", "train/1.png", "test/1.png", "spare/1.png", "1.png")
    (tmp_path / "train/empty").mkdir()
    catalog = read_catalog(tmp_path)
    assert list_entries(catalog) == [("train/a/1.png", "a", "train")]
    for unused in ("train: 1", "test: 1", "spare:", "empty:", "directly in"):
        assert unused in join_notes(catalog)


@pytest.mark.parametrize(
    ("name", "text"),
    [("results.csv", "path,label\na/1.png,b"), ("labels.csv", "ClassId,Name\n0,a")],
)
def test_other_tables_beside_class_directories_are_skipped(tmp_path, name, text):
    write_images(tmp_path, "a/1.png", "b/1.png")
    (tmp_path / name).write_text(text)
    catalog = read_catalog(tmp_path)
    assert list_entries(catalog) == [("a/1.png", "a", "train"), ("b/1.png", "b", "train")]
    assert name in join_notes(catalog)


def write_official_gtsrb(root, labels):
    write_images(root, "Final_Training/Images/00014/00000_00000.ppm", "Final_Test/Images/00000.ppm")
    (root / "Final_Test/Images/GT-final_test.test.csv").write_text("Filename;Width\n00000.ppm;8\n")
    if labels:
        labels.mkdir(exist_ok=True)
        (labels / "GT-final_test.csv").write_text("Filename;Width;ClassId\n00000.ppm;8;14\n")


@pytest.mark.parametrize("labels", [".", "GTSRB", "GTSRB/Final_Test/Images"])
@pytest.mark.parametrize(
    "level",
    [
        ".",
        "GTSRB",
        "GTSRB/Final_Training",
        "GTSRB/Final_Training/Images",
        "GTSRB/Final_Test/Images",
    ],
)
def test_the_official_layout_reads_the_same_from_any_level(tmp_path, level, labels):
    write_official_gtsrb(tmp_path / "GTSRB", tmp_path / labels)
    assert list_entries(read_catalog(tmp_path / level)) == [
        ("Final_Test/Images/00000.ppm", "14", "test"),
        ("Final_Training/Images/00014/00000_00000.ppm", "14", "train"),
    ]


def test_the_official_archives_may_each_unpack_into_a_directory(tmp_path):
    train, test = (tmp_path / f"GTSRB_Final_{part}_Images/GTSRB" for part in ("Training", "Test"))
    write_official_gtsrb(train, tmp_path / "GTSRB_Final_Test_GT")
    test.mkdir(parents=True)
    (train / "Final_Test").rename(test / "Final_Test")
    assert [entry.split for entry in read_catalog(tmp_path).entries] == ["test", "train"]


def test_the_official_test_images_without_their_labels_are_only_noted(tmp_path):
    write_official_gtsrb(tmp_path / "GTSRB", None)
    catalog = read_catalog(tmp_path)
    assert [entry.split for entry in catalog.entries] == ["train"]
    assert "unlabeled" in join_notes(catalog)


def test_kaggles_layout_has_two_splits_and_meta_is_neither(tmp_path):
    paths = {
        "Train": "Train/3/00003_00001_00002.png",
        "Test": "Test/00000.png",
        "Meta": "Meta/3.png",
    }
    write_images(tmp_path, *paths.values())
    for name, path in paths.items():
        (tmp_path / f"{name}.csv").write_text(f"Width,Roi.X1,ClassId,Path\n8,1,3,{path}\n")
    (tmp_path / "Test/GT-final_test.csv").touch()
    catalog = read_catalog(tmp_path)
    assert list_entries(catalog) == [(paths["Test"], "3", "test"), (paths["Train"], "3", "train")]
    assert catalog.entries[1].frame_id == ("3", 1, 2)
    assert list_entries(read_catalog(tmp_path / "Test")) == [("00000.png", "3", "test")]


@pytest.mark.parametrize(
    "text",
    [
        "path,label\nimages/a.png,7\nimages/停 b.png,停车\n",
        "\ufeffPATH;Label\r\nimages\\a.png;007\r\n;\r\n\r\nimages\\停 b.png;停车",
        "My signs\n\nClass\tsize\tFile name\n7.0\t1\ta.png\n停车\t2\t停 b.png\n",
        'sep=,\n"image_path", "class_id"\n "./images/a.png", "7" \n"images/停 b.png", 停车\n',
        "路径,类别\nC:\\old\\images\\a.png,7\n/home/old/images/停 b.png,停车\n",
        "images/a.png,7\nimages/停 b.png,停车\n",
    ],
)
@pytest.mark.parametrize("data_path", ["export.csv", "."])
def test_a_table_reads_as_any_tool_saves_it(tmp_path, text, data_path):
    write_images(tmp_path, "images/a.png", "images/停 b.png")
    (tmp_path / "export.csv").write_bytes(text.encode())
    catalog = read_catalog(tmp_path / data_path)
    assert list_entries(catalog) == [
        ("images/a.png", "7", "train"),
        ("images/停 b.png", "停车", "train"),
    ]
    assert not catalog.notes


@pytest.mark.parametrize(
    "text",
    [
        "path,label\ntest/a.png,x\ntrain/b.png,x\n",
        "path,label,split\ntest/a.png,x,Test\nb.png,x,train\n",
    ],
)
def test_one_table_keeps_the_splits_of_its_directories_or_its_column(tmp_path, text):
    write_images(tmp_path, "test/a.png", "train/b.png")
    (tmp_path / "labels.csv").write_text(text)
    expected = [("test/a.png", "x", "test"), ("train/b.png", "x", "train")]
    assert list_entries(read_catalog(tmp_path)) == expected


def test_all_faults_of_a_table_are_reported_with_their_lines(tmp_path):
    write_images(tmp_path, "a.png", "b.png", "c.png", "x/d.png")
    rows = ["path,label,split", "a.png,1", "", "x/a.png,1", "b.png,", "a.png,2", "c.png,1,later"]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    causes = [
        "csv:4: no image",
        "csv:5: `b.png` has no label",
        "csv:6: a.png is labeled both",
        "csv:7: `later`",
    ]
    assert all(cause in fault for cause, fault in zip(causes, read_faults(tmp_path), strict=True))


def test_duplicates_unlisted_images_and_similar_class_names_get_notes(tmp_path):
    write_images(tmp_path, "a.png", "b.png", "forgotten/c.png")
    (tmp_path / "labels.csv").write_text("path,label\na.png,Stop\na.png,Stop\nb.png,stop")
    catalog = read_catalog(tmp_path)
    assert len(catalog.entries) == 2
    assert [note.split(": ")[1] for note in catalog.notes] == ["1", "forgotten/c.png", "Stop, stop"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"path,label\na.png,\x81 ", "labels.csv: the text is not UTF-8"),
        (b"id,score\n1,2", "labels.csv:1: no header"),
        (b"path,label\nx.png,1\ny.png,2", "labels.csv:2: neither `x.png`"),
    ],
)
@pytest.mark.parametrize("data_path", ["labels.csv", "."])
def test_an_unusable_table_reports_the_cause(tmp_path, content, cause, data_path):
    write_images(tmp_path, "a.png")
    (tmp_path / "labels.csv").write_bytes(content)
    assert cause in read_faults(tmp_path / data_path)[-1]


@pytest.mark.parametrize(
    "text",
    [
        "train: one/images\nval: two\nnames: [no, '010']",
        "\ufeffTrain: ../one/images\r\nValid: [two/]\r\ntest:\r\nnames:\r\n  0: no\r\n  1: 010",
        "train: /content/old/one/images\nval: D:\\old\\two\ntest: gone\nnames: [no, '010']",
        "path: /old/one\ntrain: images\nval: ../two\ntest: null\nnames: [no, '010']",
    ],
)
def test_a_data_yaml_gives_the_splits_and_the_names(tmp_path, text):
    write_images(tmp_path, "one/images/0/a.png", "two/1/a.png")
    (tmp_path / "data.yaml").write_bytes(text.encode())
    catalog = read_catalog(tmp_path)
    expected = [("one/images/0/a.png", "0", "train"), ("two/1/a.png", "1", "validation")]
    assert list_entries(catalog) == expected
    assert [c.name for c in catalog.classes] == ["no", "010"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("train: train\n\tval: x", "data.yaml:2: not valid YAML"),
        ("", "no settings"),
        ("train: train\nval: gone", "`val: gone` does not exist"),
        ("train: train\nnames: stop", "not a list"),
        ("train: train\nnames: [stop, yield]", "no name for class 2"),
    ],
)
def test_an_invalid_data_yaml_reports_the_cause(tmp_path, text, cause):
    write_images(tmp_path, "train/1/a.png", "train/2/a.png")
    (tmp_path / "data.yaml").write_text(text)
    (fault,) = read_faults(tmp_path / "data.yaml")
    assert cause in fault


@pytest.mark.parametrize(
    ("data_path", "cause"),
    [
        ("gone", "no such"),
        ("x/a.png", "not a data set"),
        ("x", "no labels"),
        ("empty", "no labeled"),
    ],
)
def test_a_path_that_is_not_a_data_set_is_refused(tmp_path, data_path, cause):
    write_images(tmp_path, "x/a.png")
    (tmp_path / "empty").mkdir()
    (fault,) = read_faults(tmp_path / data_path)
    assert cause in fault


@pytest.mark.parametrize("directory", ["test", "test/images", "test/test", "Test/unknown"])
def test_an_unlabeled_test_directory_is_noted_and_not_fatal(tmp_path, directory):
    write_images(tmp_path, "train/a/1.png", f"{directory}/1.png")
    catalog = read_catalog(tmp_path)
    assert list_entries(catalog) == [("train/a/1.png", "a", "train")]
    assert join_notes(catalog).endswith(f"unlabeled in {tmp_path / directory}: 1")


@pytest.mark.parametrize("cell", ["a\0.png", "a" * 5000])
def test_a_path_that_no_file_could_have_is_a_fault_like_any_other(tmp_path, cell):
    write_images(tmp_path, "a.png")
    (tmp_path / "labels.csv").write_text(f"path,label\na.png,1\n{cell},2")
    assert "labels.csv:3: no image" in read_faults(tmp_path)[0]


@pytest.mark.parametrize(("directory", "name"), [("test/", "test.csv"), ("", "labels.csv")])
def test_predictions_are_labels_only_when_they_are_given_as_the_data(tmp_path, directory, name):
    write_images(tmp_path, f"{directory}stop/a.png", f"{directory}yield/b.png")
    rows = f"{directory}stop/a.png,yield,False\n{directory}yield/b.png,stop,True"
    (tmp_path / name).write_text(f"path,label,unsure\n{rows}")
    catalog = read_catalog(tmp_path)
    assert [entry.key for entry in catalog.entries] == ["stop", "yield"]
    assert "it has a model's predictions" in join_notes(catalog)
    assert [entry.key for entry in read_catalog(tmp_path / name).entries] == ["yield", "stop"]


def test_directories_that_differ_only_in_a_splits_name_are_splits(tmp_path):
    write_images(tmp_path, "seg_train/a/1.png", "seg_test/a/2.png", "seg_pred/3.png")
    assert [entry.split for entry in read_catalog(tmp_path).entries] == ["test", "train"]


@pytest.mark.parametrize("names", [("invalid", "valid"), ("driving test", "train crossing")])
def test_classes_may_have_a_splits_name_in_theirs(tmp_path, names):
    write_images(tmp_path, *(f"{name}/1.png" for name in names))
    assert tuple(c.key for c in read_catalog(tmp_path).classes) == names


def test_a_label_in_scientific_notation_is_its_number(tmp_path):
    write_images(tmp_path, "a.png", "b.png", "c.png")
    (tmp_path / "labels.csv").write_text("a.png,1.4E+01\nb.png,0.000000e+00\nc.png,1E3")
    assert [entry.key for entry in read_catalog(tmp_path).entries] == ["14", "0", "1E3"]


@pytest.mark.parametrize("label", ["#N/A", "#DIV/0!", "#NAME?", "NaN"])
def test_a_formulas_error_is_not_a_class(tmp_path, label):
    write_images(tmp_path, "a.png", "b.png")
    (tmp_path / "labels.csv").write_text(f"path,label\na.png,#1\nb.png,{label}")
    (fault,) = read_faults(tmp_path)
    assert f"labels.csv:3: `{label}` is a formula's error" in fault


def test_classes_inside_cameras_show_as_a_note(tmp_path):
    write_images(tmp_path, "north/fog/1.png", "north/sun/1.png", "south/fog/1.png")
    assert read_catalog(tmp_path).notes == (
        "Subdirectories of the classes, treated as cameras: fog, sun",
    )


@pytest.mark.parametrize("encoding", ["gbk", "utf-16"])
def test_a_table_of_class_names_is_skipped_in_any_encoding(tmp_path, encoding):
    write_images(tmp_path, "0/a.png", "1/b.png")
    (tmp_path / "labels.csv").write_text("ClassId,Name\n0,停车\n1,让行", encoding)
    catalog = read_catalog(tmp_path)
    assert [entry.key for entry in catalog.entries] == ["0", "1"]
    assert "labels.csv" in catalog.notes[0]

    (tmp_path / "labels.csv").write_text("path,label\n0/a.png,停车", encoding)
    assert [entry.key for entry in read_catalog(tmp_path).entries] == ["停车"]
