"""Helpers that call MindSpore. Import them after `tierkit.mindspore_setup.start_mindspore`."""
