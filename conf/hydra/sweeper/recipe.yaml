# Runs the kind of sweep that `sweep=` names.
_target_: hydra_plugins.recipe_runner.RecipeSweeper
params: {}
