"""Decides what each field becomes in a batch, and where each of its steps runs.

`parsing` reads the user's steps, and `planner` makes a `FieldPlan` of each field's. `BatchPlan` runs those plans for
batches that the engine gathers, and `SampleSteps` for samples that Python makes.
"""
