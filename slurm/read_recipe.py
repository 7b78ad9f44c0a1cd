"""Print a recipe's encoder, followed by options for `udgraft train`, one per line.

Usage: read_recipe.py RECIPE DATA TEACHER [KEY=VALUE]...
TEACHER is empty unless the job trains a student.
"""

import sys
from pathlib import Path

from udgraft.data.directory import find_encoder
from udgraft.errors import InputError
from udgraft.runs.loader import load_recipe

recipe_name, data_directory, teacher, *overrides = sys.argv[1:]
try:
    recipe = load_recipe(recipe_name, overrides)
    encoder = find_encoder(recipe.resolve_auto_encoder().model.encoder, Path(data_directory))
except InputError as error:
    sys.exit(f"Error: {error}")

print(encoder, *(f"--set={override}" for override in overrides), sep="\n")
if teacher and recipe.student.start == "teacher":
    print(f"--init={teacher}")
