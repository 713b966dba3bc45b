import json
import os
import shutil
from pathlib import Path

import pytest

from distfuse.hf.finetune import checkpoints
from distfuse.hf.finetune.errors import InputError

SETTINGS = {"rank": 16, "data": "abc", "steps": 10}
RELEASED = Path(__file__).parents[1] / "released/finetune/run/checkpoints/step-3"


def save(output, step):
    shutil.copytree(RELEASED, checkpoints.staging(output) / f"checkpoint-{step}")
    checkpoints.publish_checkpoint(output, step, SETTINGS)


def test_the_two_newest_checkpoints_are_kept_and_a_staged_one_is_ignored(tmp_path):
    for step in (8, 9, 10):
        save(tmp_path, step)
    (checkpoints.staging(tmp_path) / "checkpoint-11").mkdir()
    assert [path.name for path in checkpoints.published(tmp_path)] == ["step-9", "step-10"]
    assert checkpoints.resume_point(tmp_path).step == 10


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"rank": 8}, "rank was 16, now 8"), ({"steps": 9}, "steps was 10, now 9"), ({"data": "x"}, "allow-changed-data")],
)
def test_a_run_with_other_settings_is_refused_by_name(tmp_path, change, cause):
    save(tmp_path, 1)
    with pytest.raises(InputError, match=cause):
        checkpoints.require_same_run(checkpoints.resume_point(tmp_path), SETTINGS | change, tmp_path)


@pytest.mark.parametrize("state", ["missing", "damaged or cut short"])
@pytest.mark.parametrize("name", [*checkpoints.NEEDED, "settings.json", "rng_state.pth"])
def test_a_checkpoint_that_is_not_whole_is_refused_with_the_file_and_the_cure(tmp_path, name, state):
    for step in (1, 2):
        save(tmp_path, step)
    file = tmp_path / "checkpoints/step-2" / name
    os.unlink(file) if state == "missing" else os.truncate(file, file.stat().st_size - 9)
    with pytest.raises(InputError, match=f"(?s)step-2/{name} is {state}.* to resume from step-1"):
        checkpoints.resume_point(tmp_path)


def test_a_merged_model_from_elsewhere_is_not_overwritten(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "merged").mkdir()
    with pytest.raises(InputError, match="merged is in the way"):
        checkpoints.resume_point(tmp_path, merge=True)


def test_a_checkpoint_of_another_version_is_refused(tmp_path):
    save(tmp_path, 1)
    (tmp_path / "checkpoints/step-1/settings.json").write_text(json.dumps(SETTINGS | {"version": 3}))
    with pytest.raises(InputError, match="version 3"):
        checkpoints.resume_point(tmp_path)


def test_an_adapter_from_elsewhere_is_not_overwritten(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(InputError, match="already holds an adapter"):
        checkpoints.resume_point(tmp_path)


@pytest.mark.parametrize("name", ["README.md", "result.json", "config.json", "unfinished/novel.txt", "checkpoints"])
def test_a_folder_is_refused_if_the_run_would_spoil_a_file_in_it(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} is in the way"):
        checkpoints.resume_point(tmp_path)


def test_a_log_and_a_first_checkpoint_that_was_cut_off_are_in_nobodys_way(tmp_path):
    (tmp_path / "log.txt").touch()
    (checkpoints.staging(tmp_path) / "checkpoint-100").mkdir(parents=True)
    assert checkpoints.resume_point(tmp_path) is None


@pytest.mark.parametrize("name", ["file", "file/below/it"])
def test_an_output_that_cannot_be_written_is_refused_before_training(tmp_path, name):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Name a writable folder"):
        checkpoints.resume_point(tmp_path / name)


def test_a_second_job_leaves_the_rows_of_a_running_one_alone(tmp_path):
    with checkpoints.claimed(tmp_path / "new/output") as folder:
        (folder / "training").touch()
        with pytest.raises(InputError, match="Another job"), checkpoints.claimed(tmp_path / "new/output"):
            pass
        assert (folder / "training").exists()
    assert not (tmp_path / "new").exists()
