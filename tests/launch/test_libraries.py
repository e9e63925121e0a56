"""Under `pxmap run`, other libraries see the job as they would under torchrun."""

import pytest
from jobs import ROOT, run_job


@pytest.mark.slow
def test_trainers_train_each_row_once_and_save_once(tmp_path):
    script, env = (
        ROOT / "tests/scripts/libraries.py",
        {"CUDA_VISIBLE_DEVICES": "", "TMPDIR": tmp_path},
    )
    run_job(script, tmp_path, env=env, check=True, timeout=200)
    files = [path.relative_to(tmp_path) for path in tmp_path.rglob("*") if path.is_file()]
    weights = [x.parts[0] for x in files if x.suffix in ("", ".ckpt", ".safetensors")]
    assert sorted(weights) == ["accelerate-0", "lightning", "trainer-0"]
