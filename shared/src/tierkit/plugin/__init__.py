"""The pytest plugin's entry point. Without its options it only registers markers and offers fixtures."""

import os

import pytest

from tierkit import mindspore_setup
from tierkit.errors import InputError
from tierkit.mindspore_setup import DRY_RUN_VARIABLE
from tierkit.plugin.fixtures import ms_mode, record, tier
from tierkit.plugin.marker_rules import HELP
from tierkit.plugin.options import add_options

__all__ = ["ms_mode", "record", "tier"]
RUNNER_NAME = "tierkit-runner"


def pytest_addoption(parser: pytest.Parser) -> None:
    add_options(parser)


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config: pytest.Config) -> None:
    for name, text in HELP.items():
        config.addinivalue_line("markers", f"{name}: {text}")
    try:
        _register_requested_plugins(config)
    except InputError as error:
        raise pytest.UsageError(str(error)) from None


def _register_requested_plugins(config: pytest.Config) -> None:
    option, register = config.option, config.pluginmanager.register
    selects = option.tier or option.level
    workerinput = getattr(config, "workerinput", None)
    if option.tierkit_baseline:
        from tierkit.plugin.baseline import BaselinePlugin

        register(BaselinePlugin(option.tierkit_baseline))  # which refuses a bad file before any test runs
    if selects and DRY_RUN_VARIABLE in os.environ:
        from tierkit.plugin.dry_run import DryRunPlugin

        register(DryRunPlugin())
    if selects:
        from tierkit.plugin.selection import SelectionPlugin

        mindspore_setup.prepare_process()
        register(SelectionPlugin(config))
    if config.pluginmanager.has_plugin(RUNNER_NAME):
        return
    if selects and (workerinput or getattr(option, "tx", None)):
        from tierkit.plugin.device_locks import DeviceAllocatorPlugin, DeviceLockPlugin

        register(DeviceLockPlugin(workerinput) if workerinput else DeviceAllocatorPlugin(config))
    if option.isolate:
        from tierkit.plugin.isolation import IsolationPlugin

        register(IsolationPlugin(config))
    only_lists = option.collectonly or option.help or option.markers or option.showfixtures
    if (selects or option.tierkit_results) and not (option.tierkit_no_results or workerinput or only_lists):
        from tierkit.plugin.storage import StoragePlugin

        register(StoragePlugin(config))
