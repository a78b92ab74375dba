"""The examples, with the real frameworks."""

import os
import re
import socket
from pathlib import Path

import pytest
from ranks import run

EXAMPLES = Path(__file__).parent.parent / "examples"
TWO_RANKS = ["allhands", "run", "-n", "2", "--", "python"]
ACCURACY = r"accuracy ([\d.]+), by hand ([\d.]+)"


@pytest.mark.current_torch
def test_lightning_fits_on_two_devices_and_tests_on_one(tmp_path):
    output = run("python", EXAMPLES / "lightning_fit_then_test.py", cwd=tmp_path)
    ((accuracy, by_hand),) = re.findall(ACCURACY, output)
    assert "distributed_backend=allhands" in output and "2 processes" in output
    assert accuracy == by_hand and 0.6 < float(accuracy) < 1


@pytest.mark.current_torch
def test_lightning_without_solo_gets_an_error_that_points_to_it(tmp_path):
    script = (EXAMPLES / "lightning_fit_then_test.py").read_text()
    (tmp_path / "forgot.py").write_text(script.replace("with allhands.solo():", "if True:"))
    output = run("python", "forgot.py", cwd=tmp_path, succeeds=False)
    assert re.search(r"rank 1 \(.*\) left after call #\d+\n.*allhands\.solo\(\)", output), output


@pytest.mark.current_torch
def test_accelerate_prints_one_exact_accuracy_for_each_epoch():
    found = re.findall(ACCURACY, run(*TWO_RANKS, EXAMPLES / "accelerate_exact_accuracy.py"))
    assert len(found) == 3 and all(accuracy == by_hand for accuracy, by_hand in found)
    assert float(found[0][0]) < float(found[2][0]) < 1


@pytest.mark.fastai
def test_fastai_trains_on_both_ranks_from_an_accelerate_config(tmp_path):
    launcher = ["allhands", "run", "--config", EXAMPLES / "accelerate.yaml", "--", "python"]
    output = run(*launcher, EXAMPLES / "fastai_distrib_ctx.py", cwd=tmp_path)
    assert re.findall(r"rank (\d) downloads", output) == ["0"]
    first, second = re.findall(r"rank \d: (\d+) steps, accuracy ([\d.]+), weights (\S+)", output)
    # Each rank took half of the 3 x 16 batches, from a random start of its own.
    assert first == second and first[0] == "24" and float(first[1]) > 0.8


@pytest.mark.fastai
def test_fastai_predicts_in_order_after_each_of_12_folds_and_memory_stays_level(tmp_path):
    # Has malloc return large blocks at once, so that resident memory shows what is still held.
    env = {"MALLOC_MMAP_THRESHOLD_": "65536"}
    output = run(*TWO_RANKS, EXAMPLES / "fastai_folds.py", cwd=tmp_path, env=env)
    for rank in range(2):
        folds = re.findall(
            rf"rank {rank}, fold \d+: (\d+) of \1 rows, in order: True, (\d+)", output
        )
        assert len(folds) == 12 and sum(int(rows) for rows, _ in folds) == 250, output
        # One model that stayed, with its gradients and bucket, would be 12 MiB.
        assert int(folds[-1][1]) - int(folds[1][1]) < 12, output


RAY = """
import runpy, sys, ray
ray.init(address="local", include_dashboard=False, num_cpus=4, num_gpus=0, resources={"TPU": 0},
         object_store_memory=100_000_000)
for example in sys.argv[1:]:
    runpy.run_path(example, run_name="__main__")
"""


@pytest.mark.current_torch
def test_ray_trains_with_ray_train_and_in_an_actor_that_owns_two_devices(tmp_path_factory):
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        reason = "Ray listens on every interface, so it needs a network namespace with only lo"
        assert os.environ.get("CI") != "true", reason
        pytest.skip(reason)
    # Without these, Ray probes cloud metadata services and a public address.
    home = tmp_path_factory.mktemp("ray")
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    env = {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RES_OPTIONS": "attempts:0",
        "GRPC_DNS_RESOLVER": "native",
        "RAY_DEDUP_LOGS": "0",
        "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "300",
    }
    examples = [EXAMPLES / "ray_train.py", EXAMPLES / "ray_actor.py"]
    output = run("python", "-c", RAY, *examples, cwd=home, env=env)
    assert set(re.findall(r"rank (\d) on allhands: slope 1\.50", output)) == {"0", "1"}, output

    rounds = re.findall(r"round \d: pid (\d+), loss ([\d.]+)", output)
    pids, losses = [pid for pid, _ in rounds], [float(loss) for _, loss in rounds]
    assert len(set(pids)) == 2 and pids == pids[:2] * 4
    assert losses[::2] == losses[1::2] and losses[-1] < losses[0] / 10
