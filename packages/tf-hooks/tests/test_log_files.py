"""The log files keep their layout, hold no credentials, and replace nothing else."""

import argparse
import json
import shutil
from pathlib import Path

import pytest

from tf_hooks import BenchmarkFileLogger
from tierkit.errors import InputError

STORED = Path(__file__).parent / "stored" / "schema1"


def test_logs_of_release_0_1_0_are_continued_in_the_same_layout(tmp_path):
    logger = BenchmarkFileLogger(shutil.copytree(STORED, tmp_path, dirs_exist_ok=True))
    logger.log_run_info("resnet", "cifar", {"batch": 32, "rate": 0.1, "amp": True, "name": "a"}, "t1")
    logger.log_metric("speed", 1.5, "examples/s", 10, {"replicas": 2})
    logger.on_finish("success")
    old_metric, new_metric = map(json.loads, (tmp_path / "metric.log").read_text().splitlines())
    assert {**new_metric, "timestamp": old_metric["timestamp"]} == old_metric
    old_run, new_run = (json.loads((path / "benchmark_run.log").read_text()) for path in (STORED, tmp_path))
    assert (new_run.keys(), new_run["run_parameters"]) == (old_run.keys(), old_run["run_parameters"])


def test_credentials_are_redacted(tmp_path, monkeypatch):
    monkeypatch.setenv("TF_DATA_URL", "https://user:s3cr@et@example.test/data?token=s3cr&shard=7")
    monkeypatch.setenv("TF_CONFIG", '{"cluster": ["worker:2222"], "password": "s3cr et"}')
    secrets = {
        **dict.fromkeys(("api_key", "apiKey", "API-KEY", "hf_token", "db.password", "clientSecret"), "s3cr"),
        "nested": {"storage": [{"access_key": "s3cr"}], "uri": "postgres://user:a/s3cr@example.test/db"},
        "arguments": argparse.Namespace(auth_token="s3cr", epochs=3),
        "header": "Authorization: Bearer s3cr",
    }
    harmless = dict.fromkeys(("max_tokens", "tokenizer", "num_keys", "key_dim", "eos_token"), "visible")
    logger = BenchmarkFileLogger(tmp_path)
    logger.log_run_info("model", "s3://key:s3cr@bucket/set", secrets | harmless)
    logger.log_metric("speed", 1, extras=secrets)
    text = "".join(path.read_text() for path in tmp_path.iterdir())
    assert "s3cr" not in text
    assert text.count("visible") == len(harmless)
    assert all(kept in text for kept in ("example.test/data", "shard=7", "worker:2222", "epochs=3"))


def test_an_unrelated_file_is_not_replaced(tmp_path):
    (tmp_path / "benchmark_run.log").write_text("notes")
    with pytest.raises(InputError, match="not an earlier output"):
        BenchmarkFileLogger(tmp_path)
    assert (tmp_path / "benchmark_run.log").read_text() == "notes"
