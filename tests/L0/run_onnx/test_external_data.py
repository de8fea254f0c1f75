"""Where the weights are written, and which earlier files may be replaced."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from L0.run_onnx.models import (
    MLP,
    RESULT,
    SOURCE,
    assert_right,
    build,
    error,
    mlp,
    normal,
    rows,
    run,
    shrink,
    weight,
)

from apex.onnx import convert, files, pipeline


def save_with_data(path, location="weights.bin"):
    model = build(MLP.replace("Relu(h)", "Add(h, bias)"), a=weight(64, 67), bias=normal(67), b=weight(67, 64))
    onnx.save(model, path, save_as_external_data=True, location=location, size_threshold=0)


def test_external_data_stays_external_and_is_aligned():
    save_with_data(SOURCE)
    assert shrink().size_ratio < 0.65
    tensors = onnx.load(RESULT, load_external_data=False).graph.initializer
    offsets = [int(entry.value) for t in tensors for entry in t.external_data if entry.key == "offset"]
    assert len(offsets) == 2 and all(offset % 4096 == 0 for offset in offsets)
    assert_right()


def test_a_large_single_file_is_read_from_disk_and_may_need_external_data(monkeypatch):
    monkeypatch.setattr(pipeline, "_SPILL_BYTES", 0)
    monkeypatch.setattr(files, "_SINGLE_FILE_LIMIT", 10_000)
    onnx.save(mlp(), SOURCE)
    assert shrink().verified and set(os.listdir()) == {SOURCE, RESULT, f"{RESULT}.data"}
    assert_right()


def test_links_as_in_hugging_faces_cache():
    save_with_data(SOURCE)
    for folder in ("blobs", "snapshot"):
        os.mkdir(folder)
    for name, blob in ((SOURCE, "1f"), ("weights.bin", "2e")):
        shutil.copy(name, f"blobs/{blob}")
        os.symlink(f"../blobs/{blob}", f"snapshot/{name}")
    assert convert(f"snapshot/{SOURCE}", RESULT, samples=rows()).verified
    assert_right()


@pytest.mark.parametrize("target", ["real.onnx", "elsewhere/real.onnx"])
def test_a_file_written_through_a_link_loads_by_both_paths(target):
    save_with_data(SOURCE)
    os.mkdir("elsewhere")
    os.symlink(target, RESULT)
    shrink()
    feeds = rows()
    assert Path(RESULT).is_symlink() and error(run(target, feeds)[0], run(SOURCE, feeds)[0]) < 1e-2
    assert_right()


def test_a_file_may_replace_itself():
    save_with_data(RESULT, f"{RESULT}.data")
    onnx.save(onnx.load(RESULT), SOURCE)
    assert convert(RESULT, RESULT, samples=[rows()]).size_ratio < 0.65
    assert_right()


def test_the_sources_data_is_no_destination():
    model = build("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=weight())
    onnx.save(model, SOURCE, save_as_external_data=True, location="weights")
    with pytest.raises(ValueError, match="is the external data of"):
        convert(SOURCE, "weights", samples=[rows()])
    assert run(SOURCE, rows())[0].shape == (4, 64)


def data_files():
    return {path.name: path.read_bytes() for path in Path().glob("*.data")}


@pytest.mark.parametrize("is_in_place", [True, False])
@pytest.mark.parametrize("is_external", [True, False])
def test_data_that_another_program_wrote_is_left_alone(is_in_place, is_external):
    save_with_data(RESULT, f"{RESULT}.data")
    shutil.copy(RESULT, "backup.onnx")
    onnx.save(onnx.load(RESULT), SOURCE, save_as_external_data=is_external, location="weights.bin")
    before, feeds = data_files(), rows()
    assert convert(RESULT if is_in_place else SOURCE, RESULT, samples=rows()).verified
    assert before.items() <= data_files().items()
    assert np.array_equal(run("backup.onnx", feeds), run(SOURCE, feeds))
    assert_right()


def test_its_own_data_is_replaced_and_does_not_pile_up():
    for _ in range(3):
        Path("weights.bin").unlink(missing_ok=True)
        save_with_data(SOURCE)
        shrink()
    assert list(data_files()) == [f"{RESULT}.data"]
    assert_right()


def save_an_edited_copy(source, target):
    model = onnx.load(source, load_external_data=False)
    model.doc_string = "the earlier one"
    onnx.save(model, target)


@pytest.mark.parametrize("keep", [shutil.copy, os.rename, save_an_edited_copy])
def test_its_own_data_stays_for_a_copy_that_reads_it(keep):
    save_with_data(SOURCE)
    shrink()
    feeds = rows()
    expected = run(RESULT, feeds)
    keep(RESULT, "backup.onnx")
    os.unlink("weights.bin")
    save_with_data(SOURCE)
    shrink()
    assert np.array_equal(run("backup.onnx", feeds), expected)
    assert_right()


def test_onnx_ir_is_asked_only_for_what_its_version_1_0_has(monkeypatch):
    save = ir.save
    monkeypatch.setattr(ir, "save", lambda model, path, format=None: save(model, path, format))
    save_with_data(SOURCE)
    assert shrink().verified
    assert_right()
