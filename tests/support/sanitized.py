"""A pytest plugin that puts another build of the native module in place of the installed one."""

import importlib.util
import os
import sys
from pathlib import Path

[path] = Path(os.environ["SAMEWISE_TEST_NATIVE"]).glob("_native*.so")
spec = importlib.util.spec_from_file_location("samewise._native", path)
sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
