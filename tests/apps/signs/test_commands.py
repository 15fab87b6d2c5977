import csv
import json
import shutil

import pytest

from scratchnet.errors import InputError
from scratchnet.modelfile import Model
from scratchnet_apps.signs import dataset

pytestmark = pytest.mark.usefixtures("tiny_signs")


def test_search_train_and_eval_print_the_documented_json(run_command, signs, tmp_path):
    def result(*arguments):
        result = run_command("signs", *arguments, "--json", "--device", "cpu")
        assert result.code == 0, result.err
        return json.loads(result.out)

    actual = result("search", signs, "--out", tmp_path / "s", "--budget", "1e12")
    assert actual.keys() >= {"genome", "fitness", "parameters", "evaluated"}
    trained = result("train", signs, "--out", tmp_path / "t", "--from-search", tmp_path / "s")
    assert (trained["genome"], trained["images"]) == (actual["genome"], 18)
    assert trained["images_per_second"] * trained["seconds"] == pytest.approx(3 * 3 * 8)
    metrics = result("eval", signs, "--model", tmp_path / "t")
    assert (metrics["split"], metrics["images"]) == ("test", 6)
    assert metrics["accuracy"] == pytest.approx(1 - metrics["errors"] / 6)
    assert metrics["parameters"] == trained["parameters"] == actual["parameters"]

    table = run_command("signs", "search", signs, "--out", tmp_path / "s", "--budget", "1e12")
    assert table.out.split()[:4] == [
        "genome",
        actual["genome"],
        "fitness",
        f"{actual['fitness']:.2%}",
    ]
    assert "Device: " in table.err


def test_a_trained_model_has_learned_the_signs(run_command, signs, signs_run):
    result = run_command("signs", "predict", signs / "train", "--model", signs_run, "--json")
    rows = [json.loads(line) for line in result.out.splitlines()]
    assert (result.code, len(rows)) == (0, 24)
    assert rows[0].keys() == {"path", "class_id", "label", "confidence", "unsure"}
    assert sum(row["label"] in row["path"] for row in rows) >= 20


def test_an_unreadable_file_gets_an_error_and_the_other_inputs_continue(
    run_command, signs, signs_run, tmp_path
):
    (tmp_path / "text.jpg").write_text("no picture")
    inputs = tmp_path / "text.jpg", tmp_path / "lost.png", signs / "test/stop"
    result = run_command("signs", "predict", *inputs, "--model", signs_run, "--json")
    rows = [json.loads(line) for line in result.out.splitlines()]
    assert result.code == 1
    assert [row.keys() == {"path", "error"} for row in rows] == [True, True, False, False]
    assert "2 of 4 inputs" in result.err
    assert "no such file" in run_command("signs", "predict", *inputs, "--model", signs_run).out


def test_names_are_escaped_in_the_report_the_table_and_the_csv(
    run_command, signs, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    names = {"stop": '=<b>"停"', "yield": "@<b>,&amp;", "speed-30": "+<b>\x1b[2J"}
    for old, new in names.items():
        shutil.copytree(signs / "train" / old, tmp_path / "data" / new)
    assert run_command("signs", "train", "data", "--out", "run", "--epochs", 1).code == 0
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert "<b>" not in page
    assert "=&lt;b&gt;&#34;停&#34;" in page

    shutil.copy(signs / "test/stop/00004_00000.png", "=1+1,\x1b.png")
    result = run_command("signs", "predict", "=1+1,\x1b.png", "--model", "run", "--csv", "out.csv")
    assert (result.code, "=1+1,\\x1b.png" in result.out, "\x1b" in result.out) == (0, True, False)
    with (tmp_path / "out.csv").open(encoding="utf-8-sig", newline="") as file:
        (row,) = csv.DictReader(file)
    label = Model.load("run").classes[int(row["class_id"])].name
    assert (row["path"], row["label"]) == ("'=1+1,\x1b.png", f"'{label}")


def test_the_csv_never_replaces_a_file_of_the_users(run_command, signs, signs_run, tmp_path):
    (user_file := tmp_path / "labels.csv").write_text("path,label\n")
    result = run_command(
        "signs", "predict", signs, "--model", signs_run, "--csv", user_file, "--overwrite"
    )
    assert "would be overwritten" in result.errors[0]
    assert user_file.read_text() == "path,label\n"


def test_an_earlier_csv_is_replaced_only_with_overwrite(run_command, signs, signs_run, tmp_path):
    arguments = (
        "signs",
        "predict",
        signs / "test",
        "--model",
        signs_run,
        "--csv",
        tmp_path / "out.csv",
    )
    run_command(*arguments)
    predictions = arguments[-1].read_bytes()
    arguments[-1].write_bytes(corrected := predictions.replace(b",stop,", b",halt,"))
    assert "or --overwrite" in run_command(*arguments).errors[0]
    assert arguments[-1].read_bytes() == corrected != predictions
    assert (run_command(*arguments, "--overwrite").code, arguments[-1].read_bytes()) == (
        0,
        predictions,
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("train DATA --genome 8-8-16", "16 stands alone"),
        ("train DATA --genome 8-8 --from-search RUN", "not both"),
        ("train DATA --from-search RUN", "give the directory of a search"),
        ("train DATA --from-search DATA", "not a run directory"),
        ("train DATA --epochs 0", "--epochs"),
        ("train DATA --validation nan", "can't validate"),
        ("train DATA --batch-size 1000000000000", "doesn't fit in the memory of"),
        ("train DATA --device tpu", "choose auto, cpu"),
        ("train DATA --device cuda:99", "cuda"),
        ("train DATA --group-by (", "("),
        ("train DATA --preset best", "--preset"),
        ("train no-such-folder", "no-such-folder"),
        ("search DATA --minutes 1 --budget 1e12", "not both"),
        ("search DATA --minutes 0", "above 0"),
        ("search DATA --minutes nan", "finite"),
        ("search DATA --budget inf", "finite"),
        ("search DATA --epochs 2", "Only --preset paper"),
        ("search DATA --max-parameters 10", "at most 10 parameters; allow"),
    ],
)
def test_bad_input_gets_one_line_and_no_run_directory(
    run_command, signs, signs_run, tmp_path, arguments, message
):
    arguments = [
        {"DATA": signs, "RUN": signs_run}.get(argument, argument) for argument in arguments.split()
    ]
    (line,) = run_command("signs", *arguments, "--out", tmp_path / "run").errors
    assert message in line
    assert not (tmp_path / "run").exists()


def test_all_faults_in_the_data_are_listed_before_training(
    run_command, signs, tmp_path, read_files
):
    data = shutil.copytree(signs, tmp_path / "data")
    broken = [data / "train" / name / "00001_00000.png" for name in ("stop", "yield")]
    for path in broken:
        path.write_bytes(path.read_bytes()[:200])
    before = read_files(tmp_path)
    lines = run_command("signs", "train", data, "--out", tmp_path / "run").errors
    assert [line.split(": ")[1] for line in lines] == list(map(str, broken))
    assert read_files(tmp_path) == before


def test_download_prints_its_directory_or_its_error(run_command, tmp_path, monkeypatch):
    def offline(directory, progress):
        raise InputError(f"{directory}: no network")

    monkeypatch.setattr(dataset, "download_gtsrb", lambda directory, progress: progress("a", 1, 2))
    assert run_command("signs", "download", tmp_path)[:2] == (0, f"data  {tmp_path}\n")
    monkeypatch.setattr(dataset, "download_gtsrb", offline)
    assert run_command("signs", "download", tmp_path).errors == [f"Error: {tmp_path}: no network"]
